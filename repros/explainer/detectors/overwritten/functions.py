"""Prove harm in the backward of the job's own `autograd.Function`.

That is Python, which may have side effects, so it is never run again. Once it has a suspect tensor, its operators are
followed instead.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from repros.explainer.detectors.overwritten import wording
from repros.explainer.detectors.overwritten.entry import Taint
from repros.explainer.detectors.overwritten.pending import PendingChecks
from repros.explainer.detectors.overwritten.spread import Spoiled, Spread, joined
from repros.watch.api import (
    Flag,
    Span,
    Watch,
    current_node_name,
    events,
    is_readable,
    parts_in,
    tensors_in,
    unobserved,
    values,
)


class _UnseenKernels:
    """A C++ extension reads with no operator. It shows by what it writes, or by an empty tensor that nothing fills."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Span, Tensor | None]] = {}  # what an operator last left in each storage

    def made(self, tensors: Sequence[Tensor], are_empty: bool = False) -> None:
        for span, tensor in ((Span(each), each) for each in parts_in(tensors) if values.can_sample(each)):
            self._last[span.key] = span, None if are_empty else values.sample(tensor)

    def may_have_run(self, device: torch.device) -> list[Flag]:
        flags = []
        for span, sample in self._last.values():
            if sample is None:
                flags.append(values.always(device))
            elif (now := span.tensor()) is not None:
                flags.append(values.differs(sample, values.sample(now)))
        return flags


class FunctionBackward:
    def __init__(self, watch: Watch, checks: PendingChecks, start: events.FunctionBackwardStart) -> None:
        self._watch, self._checks, self._start = watch, checks, start
        self._thread = threading.get_ident()
        self._suspects: list[Spoiled] = []
        self._spread, self._unseen = Spread(watch, self._origin), _UnseenKernels()
        self._endings: list[Callable[[], None]] = []
        self._can_be_followed = True

    def is_reading(self) -> bool:
        """Or else it is a node of a backward inside it, or can no longer be followed."""
        return self._can_be_followed and current_node_name() == self._start.ctx.name()

    def suspect(self, tensor: Tensor, taint: Taint, right: Tensor | None) -> None:
        self._suspects.append(Spoiled(Span(tensor), taint, right))
        if not self._endings:
            with unobserved():
                self._unseen.made(tensors_in(self._start.gradients))
            during = self._watch.during
            self._endings = [
                during(events.Operation, self._operation),
                during(events.Write, lambda write: self._left_torch(write.targets if write.operator.is_opaque else ())),
                during(events.AddressTaken, lambda taken: self._left_torch([taken.tensor])),
                during(events.Listed, lambda listed: self._left_torch([listed.tensor])),
            ]

    def _origin(self, tensor: Tensor) -> Spoiled | None:
        here = Span(tensor)
        near = [each for each in self._suspects if each.span.key == here.key and each.span.may_overlap(here)]
        if same := [each for each in near if each.span.place == here.place] or near[: len(near) == 1]:
            return same[0]
        return Spoiled(here, taint, None) if (taint := joined([each.taint for each in near])) else None

    def _harm(self, taint: Taint | None) -> None:
        if taint is not None:
            self._checks.add(taint, self._start.ctx.name())

    def _operation(self, operation: events.Operation) -> None:
        if threading.get_ident() != self._thread:
            return
        if not self._watch.can_use_tensors():
            self.give_up()
            return
        with unobserved():
            self._unseen.made(operation.outputs, operation.operator.only_allocates)
            if not operation.operator.only_allocates:
                taint, outputs = self._spread.through(operation)
                self._harm(None if outputs else taint)  # it gave Python a number

    def _left_torch(self, tensors: Sequence[Tensor]) -> None:
        if threading.get_ident() == self._thread and self._watch.can_use_tensors():
            with unobserved():
                for tensor in filter(is_readable, parts_in(tensors)):
                    self._harm(known[0] if (known := self._spread.of(tensor)) else None)

    def _stop(self) -> None:
        self._can_be_followed, self._suspects = False, []
        while self._endings:
            self._endings.pop()()
        del self._spread  # it holds copies, and refers to this object

    def give_up(self) -> None:
        """Where its operators cannot tell, as when it runs a backward of its own, a changed value counts."""
        if self._can_be_followed:
            for each in self._suspects:
                self._harm(each.taint)
            self._stop()

    def end(self, end: events.FunctionBackwardEnd) -> None:
        if end.has_raised or not self._suspects:
            self.give_up()
            return
        self._left_torch(end.gradients)
        with unobserved():
            # What outlives the backward may be a gradient too, as a weight's `main_grad` is.
            own = {each.span.key for each in self._suspects}
            for key, each in self._spread.spoiled.items():
                self._harm(None if key in own or each.is_scratch or each.span.freed else each.taint)
            if flags := self._unseen.may_have_run(self._suspects[0].taint.is_wrong.device):
                for each in self._suspects:
                    self._harm(each.taint.only_if(values.any_of(flags)).with_doubt(wording.UNSEEN_KERNEL))
        self._stop()
