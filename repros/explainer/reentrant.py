"""Watch reentrant checkpoints for tensors with history that are not direct arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from repros.explainer import names
from repros.explainer.attributes import LostAttributes
from repros.explainer.blocks import Block
from repros.explainer.graph import nodes_from
from repros.explainer.modes import Modes
from repros.explainer.operators import tensors_in
from repros.explainer.sites import Site
from repros.explainer.state import State

FREED = "backward through the graph a second time"
_DEPTH = 4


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
    for each, container in contents if depth else ():
        yield from _tucked_away(each, how or container, depth - 1)


class Reentrant:
    def __init__(self, state: State, modes: Modes, lost: LostAttributes) -> None:
        self._state, self._modes, self._lost = state, modes, lost
        self._running: tuple[Site | None, str, str] | None = None  # set while a hidden input's graph runs
        self._unwatched: str | None = None  # a Function, other than torch's checkpoint, that ran an inner backward

    def watch(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Callable[..., Any]:
        """Wrap a checkpoint's function, which is called for the forward and then for each recomputation."""
        site = self._state.here()
        block = Block(self._state, site, (each for each in inputs if isinstance(each, Tensor)))
        hidden = block.with_history = {
            tensor.grad_fn: how for each in (function, *inputs) for tensor, how in _tucked_away(each) if tensor.grad_fn
        }
        attributes = [tuple(vars(each)) if isinstance(each, Tensor) else () for each in inputs]
        calls = 0

        def watched(*args: Any) -> Any:
            nonlocal calls
            calls += 1
            for argument, had in zip(args, attributes, strict=False) if calls > 1 else ():
                self._lost.expect(argument, had, site, "reentrant")
            block.enter(sys._getframe() if calls > 1 else None)
            try:
                with self._modes.watching_operators():
                    outputs = function(*args)
            finally:
                block.leave()
            if calls > 1 and hidden:
                for node in nodes_from(tensors_in([outputs]), stop_at=hidden.__contains__):
                    if node in hidden:
                        self._follow(node, (site, hidden[node], node.name()))
            return outputs

        return watched

    def _follow(self, root: Any, facts: tuple[Site | None, str, str]) -> None:
        """The inner backward will run `root`'s graph. That is a fault only if a node of it then runs again."""

        def begin(*_: object) -> None:
            self._running = facts

        def end(*_: object) -> None:
            self._running = None

        for node in nodes_from([root], stop_at=lambda node: "repros" in node.metadata):
            if node.next_functions and "repros" not in node.metadata:
                node.metadata["repros"] = True
                node.register_prehook(begin)
                node.register_hook(end)

    def began(self, inside: Any) -> None:
        """A backward has begun, within the node `inside` unless it is the outermost."""
        if inside is None:
            self._unwatched = None
        elif getattr(inside, "_forward_cls", None) is not CheckpointFunction:
            self._unwatched = inside.name()

    def raised(self, error: RuntimeError) -> None:
        facts, self._running = self._running, None
        if facts is None and self._unwatched and FREED in str(error):
            self._state.note(
                f"Cannot tell why a graph ran twice: {self._unwatched} runs a backward of its own, and only "
                "torch.utils.checkpoint is watched. If it is a checkpoint, see `repros show flux2-checkpoint`."
            )
        if facts is not None and FREED in str(error) and self._state.is_new("hidden", facts[0]):
            site, how, made_by = facts
            self._state.report(
                {
                    "kind": "hidden-checkpoint-input",
                    "silent": False,
                    "checkpoint": names.place(site),
                    "through": how,
                    "cause": f"A tensor made by {made_by} came in through {how}. Only direct tensor arguments are "
                    "detached, so the checkpoint's inner backward ran that tensor's graph and freed it.",
                    "advice": "Pass the tensor as a direct argument, and split or unpack it inside the function; "
                    "or use use_reentrant=False.",
                    "case": "flux2-checkpoint",
                }
            )
