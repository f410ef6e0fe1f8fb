"""Follow one replica against one other rank's, step by step.

A *drift* begins when parameters differ after a step, and ends when they all agree again. It *lasts* once they also
differ before a later step, or at the end. One look is not enough: a sharded optimizer's replicas differ for a moment
after its step, and noisy weights do during the forward.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repros.explainer.detectors.ranks_differ import checksums
from repros.explainer.detectors.ranks_differ.replica import Cause, Look, Step
from repros.explainer.detectors.ranks_differ.traffic import Totals
from repros.watch.api import Site


@dataclass(eq=False)
class Drift:
    first: Step
    parameters: set[int]  # by their ids, as are those below
    outside_samples: set[int]  # only a sum of the whole can show that these agree
    cause: Cause | None
    was_there_before: bool
    lasts: bool = False
    is_over: bool = False
    was_averaged: bool = False  # it ended after the ranks had sent each other enough for that
    length: int = 0  # in steps


class Comparison:
    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.drift: Drift | None = None
        self.period = 0  # the longest drift that ended in an average
        self.excused: set[int] = set()  # parameters that have been warned of
        self.is_unlike = False  # the ranks have different parameters
        self.traffic = Totals()  # at the latest look
        self.done = -1  # the latest step that was compared
        self._ended: list[Drift] = []

    def advance(self, steps: Sequence[Step], page: Mapping[str, Any]) -> None:
        missed: list[Step] = []  # the other rank no longer posts them
        for step in steps:
            if step.number > self.done and step.is_over and (theirs := page.get(step.tag)):
                self.done = step.number
                if self._is_like(step, theirs, theirs["before"]):
                    self._step(step, theirs, next((each for each in missed if each.cause), None))
                missed = []
            elif step.number > self.done:
                missed.append(step)

    def drifts(self) -> list[Drift]:
        """Those that have ended since the last call, and the present one."""
        ended, self._ended = self._ended, []
        return [*ended, *filter(None, [self.drift])]

    def _is_like(self, step: Step, theirs: Mapping[str, Any], sums: str) -> bool:
        is_like = theirs["elements"] == sum(step.layout.sizes) and len(sums) == len(step.looks["before"].sums)
        self.is_unlike |= not is_like
        return is_like

    def _step(self, step: Step, theirs: Mapping[str, Any], suspect: Step | None) -> None:
        """The `suspect` is an earlier step, which was not compared, and in which a cause was seen."""
        if (drift := self.drift) and step.number == drift.first.number + 1 and not (drift.cause and drift.cause.site):
            drift.cause = step.cause or drift.cause  # a close watch comes a step late
        before, _ = self._look(step, step.looks["before"], theirs["before"])
        if self.drift and self.drift.parameters & before:
            self.drift.lasts = True
        if "after" in step.looks and "after" in theirs:
            after, few = self._look(step, step.looks["after"], theirs["after"])
            if after and self.drift is None and before and suspect:
                self.drift = Drift(suspect, after, few, suspect.cause, was_there_before=False)
            elif after and self.drift is None:
                self.drift = Drift(step, after, few, step.cause, was_there_before=bool(before))
        elif ("after" in step.looks or "after" in theirs) and self.drift is None:
            cause = Cause("stepped", step.stepped_at or (theirs["line"] and Site(*theirs["line"])))
            self.drift = Drift(step, set(step.layout.ids) - self.excused, set(), cause, was_there_before=False)

    def conclude(self, last: Step, look: Look, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
        """With each rank's `last_page`."""
        if not self._is_like(last, theirs, theirs["sums"]):
            return
        differing, few = self._look(last, look, theirs["sums"])
        differing -= {last.layout.ids[at] for at in (*ours["touched"], *theirs["touched"])}
        if self.drift is None and differing:
            cause = last.cause if ours["trained"] == theirs["trained"] else Cause("alone", last.stepped_at)
            self.drift = Drift(last, differing, few, cause, was_there_before=False)
        if self.drift and self.drift.parameters & differing:
            self.drift.lasts = True

    def _look(self, step: Step, look: Look, theirs: str) -> tuple[set[int], set[int]]:
        """The parameters that differ, and those that do so only outside their samples. This may end the drift."""
        drift, sent, self.traffic = self.drift, look.traffic.sent - self.traffic.sent, look.traffic
        if drift is None and look.sums == theirs:
            return set(), set()
        ids = step.layout.ids
        found = checksums.differences(look.sums, theirs)
        same, same_sample, apart, rounding, few = ({ids[at] for at in each} - self.excused for each in found)
        if drift.cause if drift else step.cause:
            apart |= rounding
        elif rounding:  # where ranks round differently, that explains a few elements too
            same, few = same | rounding | few, set()
        if drift:
            mended = drift.parameters & (same | (same_sample - few - drift.outside_samples))
            drift.length = step.number - drift.first.number
            drift.outside_samples = (drift.outside_samples | (few & drift.parameters)) - apart
            if left := drift.parameters - mended:
                drift.parameters = left
            else:
                drift.is_over, drift.was_averaged, self.drift = True, sent >= step.layout.size_of(mended), None
                self.period = max(self.period, drift.length + 1 if drift.was_averaged else 0)
                self._ended.append(drift)
        return apart | few, few
