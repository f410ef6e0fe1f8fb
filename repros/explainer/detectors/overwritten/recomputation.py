"""Follow a checkpoint's recomputation.

It saves little or nothing, but its recomputation reads the parameters and buffers again. If one was overwritten
meanwhile, whatever is computed from it and then saved may be wrong too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from repros.explainer.detectors.overwritten.captures import Captures
from repros.explainer.detectors.overwritten.entry import Entry, Taint
from repros.explainer.detectors.overwritten.ledger import Ledger
from repros.explainer.detectors.overwritten.spread import Spoiled, Spread, joined
from repros.watch.api import Span, Watch, events, is_readable, key_of, parts_in, parts_of, unobserved

_OWN_INPUT = (
    "A reentrant checkpoint wrote to its own input, under hooks or inside another checkpoint, so its recomputation "
    "began with the changed values. Whether that did harm was not checked."
)
_CACHED = (
    "A selective checkpoint's forward wrote to a tensor that it had cached, so its recomputation began with the "
    "changed values. Whether that did harm was not checked."
)


class _Deferred(NamedTuple):
    """An operator that ran while no tensor could be made, as in Inductor's code."""

    read: list[tuple[Span, list[Entry]]]  # each with what the forward captured of it
    outputs: list[Span]


def _origin(ledger: Ledger, entries: Sequence[Entry]) -> Spoiled | None:
    """Of a tensor from outside, given its entries."""
    for entry in entries:
        if entry.span is None or not ledger.is_suspect(entry) or (now := entry.span.tensor()) is None:
            continue
        if suspicion := ledger.suspicion(entry, now):
            right = entry.history.before if entry.history and not suspicion.shard else None
            return Spoiled(entry.span, Taint((suspicion,), suspicion.is_wrong), right)
    return None


def _origin_of(ledger: Ledger, captures: Captures, tensor: Tensor) -> Spoiled | None:
    return _origin(ledger, captures.holding(tensor))


class Recomputation:
    def __init__(self, watch: Watch, ledger: Ledger, captures: Captures) -> None:
        self._watch, self._ledger, self.captures = watch, ledger, captures
        self._spread = Spread(watch, partial(_origin_of, ledger, captures))
        self._saving: list[tuple[Span, events.Saved, Entry]] = []  # by the operator that is running
        self._deferred: list[_Deferred] = []
        self.is_followed = False

    def begin(self, inputs: Sequence[object]) -> bool:
        """Whether this recomputation has to be followed, operator by operator."""
        if self.captures.has_lost_an_input(inputs):
            self._watch.note(_OWN_INPUT)
        self.is_followed = self.captures.may_differ() and self._watch.can_use_tensors()
        return self.is_followed

    def end(self, keeps_graph: bool) -> None:
        self.is_followed = False
        self._spread.spoiled.clear()
        self._deferred.clear()
        if not keeps_graph:  # or the optimizer's step would have us copy every parameter
            self.captures.clear()

    def _defer(self, operation: events.Operation) -> None:
        read = [(Span(each), self.captures.holding(each)) for each in parts_in(operation.read) if is_readable(each)]
        self._deferred.append(
            _Deferred(read, [Span(each) for each in parts_in(operation.outputs) if is_readable(each)])
        )

    def _catch_up(self) -> None:
        """These cannot be run again, so all that they made from a suspect tensor is suspect."""
        deferred, self._deferred, spoiled = self._deferred, [], self._spread.spoiled
        for read, outputs in deferred:
            origins = (spoiled.get(span.key) or _origin(self._ledger, entries) for span, entries in read)
            if taint := joined([each.taint for each in origins if each]):
                spoiled |= {span.key: Spoiled(span, taint, None) for span in outputs}

    def _mark(self, saved: events.Saved, entry: Entry, known: Sequence[tuple[Taint, Tensor | None]]) -> None:
        """With the right values, its node can be run on both."""
        entry.taint, entry.right = joined([taint for taint, _ in known]), known[0][1] if len(known) == 1 else None
        if entry.right is not None:
            self._ledger.to_be_copied.add(saved)

    def saved(self, saved: events.Saved, entry: Entry, tensor: Tensor) -> None:
        if not self._watch.can_use_tensors():
            return
        parts = parts_of(tensor)
        with unobserved():
            self._catch_up()
            if entry.taint is None:
                self._mark(saved, entry, [known for part in parts if (known := self._spread.of(part))])
        if parts and self._watch.is_in_operation():
            self._saving.append((Span(parts[0]), saved, entry))

    def in_recomputation(self, operation: events.Operation) -> None:
        saving, self._saving = self._saving, []
        if operation.operator.only_allocates:
            return
        if self.captures.changed.intersection(map(key_of, operation.outputs[len(operation.targets) :])):
            self._watch.note(_CACHED)
        with unobserved():
            if not self._watch.can_use_tensors():
                self._defer(operation)
                return
            self._catch_up()
            taint, outputs = self._spread.through(operation)
            if taint is None:
                return
            # An operator saves its outputs before it returns them. One that was stopped there has returned none.
            read = set(map(key_of, parts_in(operation.read)))
            for span, saved, entry in saving:
                if span.key not in read:
                    alike = [each for each in outputs if each.span.key == span.key] or [
                        each for each in outputs if (each.span.shape, each.span.dtype) == (span.shape, span.dtype)
                    ]
                    known = [(each.taint, each.right) for each in alike if not each.is_scratch]
                    self._mark(saved, entry, known if alike else [(taint, None)])
