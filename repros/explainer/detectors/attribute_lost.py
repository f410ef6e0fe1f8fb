"""Notice when backward looks for a Python attribute that a saved tensor has lost."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection
from dataclasses import dataclass, replace
from types import FrameType

from torch import Tensor

from repros.explainer.findings import Finding, Place
from repros.watch import events, names
from repros.watch.backwards import in_backward
from repros.watch.blocks import Audience
from repros.watch.core import Runtime
from repros.watch.memory import Span, is_readable, unobserved
from repros.watch.sites import Site, is_machinery

_GUIDES = {
    "user": (
        "Under saved-tensor hooks, backward gets a new tensor object, without the attributes of the one saved.",
        "Keep the value on ctx, have the unpack hook record it in a table that backward reads, or unpack to a "
        "__torch_dispatch__ wrapper subclass.",
    ),
    "checkpoint": (
        "A non-reentrant checkpoint gives backward a recomputed tensor object, without the original's attributes.",
        "Keep the value on ctx in forward, and read it from there.",
    ),
    "reentrant": (
        "A reentrant checkpoint recomputes from detached copies of its tensor arguments, which have no attributes.",
        "Pass the value as an argument of its own, or use use_reentrant=False.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class AttributeLost(Finding):
    kind = "attribute-lost"
    headline = "backward looked for a Python attribute that had been dropped"

    attribute: str
    saved: Place | None
    lookup: Place | None

    def places(self) -> list[tuple[str, Place | None]]:
        return [("lookup", self.lookup), ("saved", self.saved)]

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.attribute


class _Tripwire:
    """Sits on the Tensor class, so Python reaches it only when a tensor lacks the attribute itself."""

    def __init__(self, name: str, owner: Detector) -> None:
        self._name, self._owner = name, owner

    def __get__(self, tensor: Tensor | None, kind: type) -> None:
        if tensor is None:
            raise AttributeError(f"type object {kind.__name__!r} has no attribute {self._name!r}")
        self._owner.missed(tensor, self._name, sys._getframe(1))
        raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")


class Detector:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lost: dict[tuple[object, ...], tuple[Span, Site | None, str]] = {}
        self._wired: set[str] = set()
        self._found: list[tuple[Audience, AttributeLost]] = []  # until backward's end shows whether it was silent
        runtime.events.on(events.Packed, self._packed)
        runtime.events.on(events.Handed, self._handed)
        runtime.events.on(events.CheckpointStart, self._checkpoint_start)
        runtime.events.on(events.BackwardEnd, self._backward_end)
        runtime.events.on(events.Closing, self._closing)

    def _packed(self, packed: events.Packed) -> None:
        # The object too, for attributes that are set after the save.
        packed.saved.attached[self] = tuple(vars(packed.tensor)), weakref.ref(packed.tensor)

    def _handed(self, handed: events.Handed) -> None:
        saved = handed.saved
        if saved.hooks and self in saved.attached:
            had, source = saved.attached[self]
            attributes = {*had, *getattr(source(), "__dict__", ()), *vars(handed.tensor)}
            self._expect(handed.tensor, attributes, saved.site, saved.hooks)

    def _checkpoint_start(self, start: events.CheckpointStart) -> None:
        checkpoint = start.checkpoint
        if not start.recomputing:
            checkpoint.attached[self] = [
                tuple(vars(each)) if isinstance(each, Tensor) else () for each in start.arguments
            ]
            return
        for argument, had in zip(start.arguments, checkpoint.attached.get(self, ()), strict=False):
            if isinstance(argument, Tensor):
                self._expect(argument, had, checkpoint.site, "reentrant")

    def _expect(self, tensor: Tensor, attributes: Collection[str], site: Site | None, how: str) -> None:
        """Backward is about to get an alias of `tensor` that lacks `attributes`."""
        if not attributes or not is_readable(tensor):
            return
        span = Span(tensor)
        for name in attributes:
            self._lost[(name, *span.place)] = span, site, how
            if name not in self._wired and not hasattr(Tensor, name):
                self._wired.add(name)
                setattr(Tensor, name, _Tripwire(name, self))

    def missed(self, tensor: Tensor, name: str, asker: FrameType) -> None:
        with unobserved():
            lost = self._lost.get((name, *Span(tensor).place)) if is_readable(tensor) else None
        if lost is None or is_machinery(asker):
            return
        (_, saved_at, how), asked_at, audience = lost, self._runtime.here(), self._runtime.audience()
        if audience.is_new(AttributeLost, name, asked_at):
            finding = AttributeLost(
                silent=True,
                attribute=name,
                saved=names.place(saved_at),
                lookup=names.place(asked_at),
                cause=f"The tensor had `.{name}`. {_GUIDES[how][0]}",
                advice=_GUIDES[how][1],
                case="hook-attributes",
            )
            self._found.append((audience, finding))

    def _report(self, error: BaseException | None = None) -> None:
        found, self._found = self._found, []
        for audience, finding in found:
            # If the last lookup had no default, it was not silent after all.
            raised = isinstance(error, AttributeError) and f"has no attribute {finding.attribute!r}" in str(error)
            audience.report(replace(finding, silent=False) if raised and finding is found[-1][1] else finding)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if not in_backward():
            self._report(end.error)
            if not self._runtime.running:
                self._unwire()

    def _closing(self, closing: events.Closing) -> None:
        self._report()
        if closing.is_last:
            self._unwire()

    def _unwire(self) -> None:
        self._lost.clear()
        while self._wired:
            delattr(Tensor, self._wired.pop())
