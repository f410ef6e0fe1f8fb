"""Watch reentrant checkpoints for tensors with history that are not direct arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from repros.base.messages import FREED
from repros.base.places import Place
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Site,
    Watch,
    base_of,
    events,
    history_of,
    is_reentrant_checkpoint,
    nodes_from,
    place,
    tensors_in,
)

_DEPTH = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class HiddenInput(Finding):
    kind = "hidden-checkpoint-input"
    headline = "a tensor with history reached a reentrant checkpoint unseen, and its graph ran again"
    place_labels = (("checkpoint", "checkpoint"),)

    checkpoint: Place | None
    through: str

    def places(self) -> list[tuple[str, Place | None]]:
        return [("checkpoint", self.checkpoint)]


def _tucked_away(value: object, how: str = "", depth: int = _DEPTH) -> Iterator[tuple[Tensor, str]]:
    """The tensors inside `value`, each with the outermost thing that holds it."""
    contents: list[tuple[object, str]] = []
    if isinstance(value, Tensor):
        yield from [(value, how)] if how else []
    elif isinstance(value, tuple | list):
        contents = [(each, "a tuple" if isinstance(value, tuple) else "a list") for each in value]
    elif isinstance(value, Mapping):
        contents = [(each, "a dict") for each in value.values()]
    elif isinstance(value, functools.partial):
        contents = [(value.func, "a partial"), (value.args, "a partial"), (value.keywords, "a partial's keyword")]
    elif dataclasses.is_dataclass(value):
        contents = [(getattr(value, field.name, None), "a dataclass") for field in dataclasses.fields(value)]
    elif isinstance(value, type(_tucked_away)):
        contents = [(value.__defaults__, "a default argument"), (value.__kwdefaults__, "a default argument")]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not bound yet
                contents.append((cell.cell_contents, "a closure"))
    if depth:
        for each, container in contents:
            yield from _tucked_away(each, how or container, depth - 1)


def _note_history(hidden: dict[Any, str], operation: events.Operation) -> None:
    """The forward runs under no_grad, so whatever has history has come from outside."""
    for tensor in operation.read:
        if tensor.requires_grad:
            node = history_of(tensor) or ((base := base_of(tensor)) is not None and history_of(base))
            if node:
                hidden.setdefault(node, "an attribute or a global")


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._running: tuple[Site | None, str, str] | None = None  # set while a hidden input's graph runs
        self._unwatched: str | None = None  # a Function, other than torch's checkpoint, that ran an inner backward
        watch.on(events.CheckpointStart, self._checkpoint_start)
        watch.on(events.CheckpointEnd, self._checkpoint_end)
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)

    def _checkpoint_start(self, start: events.CheckpointStart) -> None:
        if start.checkpoint.reentrant and not start.recomputing:
            tucked = (pair for each in (start.function, *start.arguments) for pair in _tucked_away(each))
            hidden = start.checkpoint.attached[self] = {node: how for t, how in tucked if (node := history_of(t))}
            self._watch.in_checkpoint(start, functools.partial(_note_history, hidden))

    def _checkpoint_end(self, end: events.CheckpointEnd) -> None:
        if end.recomputing and (hidden := end.checkpoint.attached.get(self)):
            for node in nodes_from(tensors_in([end.outputs]), stop_at=hidden.__contains__):
                if node in hidden:
                    self._follow(node, (end.checkpoint.site, hidden[node], node.name()))

    def _follow(self, root: Any, facts: tuple[Site | None, str, str]) -> None:
        """The inner backward will run `root`'s graph. That is a fault only if a node of it then runs again."""

        def begin(*_: object) -> None:
            self._running = facts

        def end(*_: object) -> None:
            self._running = None

        for node in nodes_from([root], stop_at=lambda node: "repros" in node.metadata):
            if node.next_functions and "repros" not in node.metadata:
                node.metadata["repros"] = True
                self._watch.hook_node(node, begin, end)

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None:
            self._unwatched = None
        elif not is_reentrant_checkpoint(start.inside):
            self._unwatched = start.inside.name()

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if not isinstance(end.error, RuntimeError):
            return
        facts, self._running = self._running, None
        if FREED not in str(end.error):
            return
        if facts is None and self._unwatched:
            self._watch.note(
                f"Cannot tell why a graph ran twice: {self._unwatched} runs a backward of its own, and only "
                "torch.utils.checkpoint is watched. If it is a checkpoint, see `repros show flux2-checkpoint`."
            )
        if facts is not None and (reporter := Reporter(self._watch)).is_new(HiddenInput, facts[0]):
            site, how, made_by = facts
            finding = HiddenInput(
                silent=False,
                checkpoint=place(site),
                through=how,
                cause=f"A tensor made by {made_by} came in through {how}. Only direct tensor arguments are "
                "detached, so the checkpoint's inner backward ran that tensor's graph and freed it.",
                advice="Pass the tensor as a direct argument, and split or unpack it inside the function; "
                "or use use_reentrant=False.",
                case="flux2-checkpoint",
            )
            reporter.report(finding)
