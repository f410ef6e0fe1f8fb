"""Notice when backward looks for a Python attribute that a saved tensor has lost."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor

from repros.base.places import Place
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, Span, Watch, events, in_backward, is_readable, key_of, place, unobserved

_GUIDES = {
    "user": (
        "Under saved-tensor hooks, backward gets a new tensor object, without the attributes of the one saved.",
        "Keep the value on ctx in forward. If only a hook knows it, have the unpack hook record it in a table that "
        "backward reads and empties, or unpack to a __torch_dispatch__ wrapper subclass.",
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
    place_labels = (("saved", "saved at"), ("lookup", "looked up"))

    attribute: str
    saved: Place | None
    lookup: Place | None

    def places(self) -> list[tuple[str, Place | None]]:
        return [("lookup", self.lookup), ("saved", self.saved)]

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.attribute


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._lost: dict[tuple[object, ...], tuple[Span, Site | None, str]] = {}
        self._lost_in: set[int] = set()  # their storages
        self._missing = watch.missing_attributes(self._missed)
        self._found: list[tuple[Reporter, AttributeLost]] = []  # until backward's end shows whether it was silent
        watch.on(events.Packed, self._packed)
        watch.on(events.Unpacked, self._unpacked)
        watch.on(events.Handed, lambda handed: self._watch_vars(handed.tensor))
        watch.on(events.CheckpointStart, self._checkpoint_start)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.Closing, lambda _: self._report())

    def _packed(self, packed: events.Packed) -> None:
        # The object too, for attributes that are set after the save.
        packed.saved.attached[self] = tuple(vars(packed.tensor)), weakref.ref(packed.tensor)

    def _unpacked(self, unpacked: events.Unpacked) -> None:
        saved = unpacked.saved
        if saved.hooks and self in saved.attached:
            had, source = saved.attached[self]
            attributes = {*had, *getattr(source(), "__dict__", ()), *vars(unpacked.tensor)}
            self._expect(unpacked.tensor, attributes, saved.site, saved.hooks)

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
                self._watch_vars(argument)

    def _watch_vars(self, tensor: Tensor) -> None:
        if key_of(tensor) in self._lost_in:
            self._missing.watch_vars(tensor)

    def _expect(self, tensor: Tensor, attributes: Collection[str], site: Site | None, how: str) -> None:
        """Backward is about to get an alias of `tensor` that lacks `attributes`."""
        if not attributes or not is_readable(tensor):
            return
        span = Span(tensor)
        self._lost_in.add(span.key)
        for name in attributes:
            self._lost[(name, *span.place)] = span, site, how
            self._missing.add(name)

    def _missed(self, tensor: Tensor, name: str) -> None:
        with unobserved():
            lost = self._lost.get((name, *Span(tensor).place)) if is_readable(tensor) else None
        if lost is None:
            return
        (_, saved_at, how), asked_at, reporter = lost, self._watch.here(), Reporter(self._watch)
        if reporter.is_new(AttributeLost, name, asked_at):
            finding = AttributeLost(
                silent=True,
                attribute=name,
                saved=place(saved_at),
                lookup=place(asked_at),
                cause=f"The tensor had `.{name}`. {_GUIDES[how][0]}",
                advice=_GUIDES[how][1],
                case="hook-attributes",
            )
            self._found.append((reporter, finding))

    def _report(self, error: BaseException | None = None) -> None:
        found, self._found = self._found, []
        for reporter, finding in found:
            # If the last lookup had no default, it was not silent after all.
            raised = isinstance(error, AttributeError | KeyError) and str(error).endswith(repr(finding.attribute))
            reporter.report(replace(finding, silent=False) if raised and finding is found[-1][1] else finding)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if not in_backward():
            self._report(end.error)
            if not self._watch.running_backwards:
                self._lost.clear()
                self._lost_in.clear()
                self._missing.clear()
