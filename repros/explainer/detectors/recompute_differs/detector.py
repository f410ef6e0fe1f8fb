"""Compare what backward gets from a recomputation with what the forward made."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from repros.base.messages import RECOMPUTED_OTHERS
from repros.explainer.detectors.recompute_differs import wording
from repros.explainer.detectors.recompute_differs.buffers import Buffers
from repros.explainer.detectors.recompute_differs.caches import Caches
from repros.explainer.detectors.recompute_differs.symptoms import Symptoms
from repros.explainer.detectors.recompute_differs.transcript import (
    Difference,
    Transcript,
    apart,
    first_difference,
    were_given_the_same,
)
from repros.explainer.releases import releases_of
from repros.explainer.reporter import Reporter
from repros.watch.api import Flag, OnRead, Site, Watch, events, tensors_in


@dataclass
class _Runs:
    forward: Transcript
    caches: Caches | None  # of a reentrant one
    is_whole: bool = False  # the forward has ended
    again: Transcript | None = None


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        watch.follow()
        self._last: tuple[Site | None, _Runs | None, bool] | None = None  # recomputation, and whether it raised
        self._pending: list[tuple[list[Flag], OnRead]] = []
        self._buffers, self._has_checkpoints = Buffers(watch), False  # first, since its account is the better one
        self._symptoms = Symptoms(watch)
        self._doubted: dict[object, int] = {}  # the line that read a cache, and the first step in which it did
        watch.on(events.CheckpointStart, self._checkpoint_start)
        watch.on(events.CheckpointEnd, self._checkpoint_end)
        watch.on(events.BackwardEnd, self._backward_end)

    def _checkpoint_start(self, start: events.CheckpointStart) -> None:
        watch, attached = self._watch, start.checkpoint.attached
        if not self._has_checkpoints:  # only now, since each handler of saves or writes slows every step
            self._has_checkpoints = True
            watch.on(events.Write, self._buffers.writing)
            watch.on(events.Save, self._save)
        if not start.recomputing:
            if watch.is_close():
                forward = Transcript(watch, start.arguments, watch.has_user_hooks())
                attached[self] = _Runs(forward, Caches(watch) if start.checkpoint.reentrant else None)
                watch.in_checkpoint(start, forward.add)
        elif (runs := attached.get(self)) and runs.is_whole:
            runs.again = Transcript(watch, start.arguments, runs.forward.given is not None)
            watch.in_checkpoint(start, runs.again.add)
            if runs.caches:
                watch.in_checkpoint(start, runs.caches.in_recomputation)
        else:  # a backward inside the function recomputes a part of it
            attached.pop(self, None)
        self._symptoms.start(start, is_judged=self in attached)

    def _save(self, save: events.Save) -> None:
        if save.checkpoints and save.saved.hooks == "checkpoint":
            checkpoint, is_unfilled = save.checkpoints[-1], save.during and save.during.operator.fills_own_saves
            if not is_unfilled:
                self._symptoms.saved(checkpoint, save.tensor)
            if runs := checkpoint.attached.get(self):
                (runs.again or runs.forward).add_result(None if is_unfilled else save.tensor)

    def _checkpoint_end(self, end: events.CheckpointEnd) -> None:
        checkpoint, runs = end.checkpoint, end.checkpoint.attached.get(self)
        if end.recomputing:
            self._last = checkpoint.site, runs, end.has_raised
        self._symptoms.end(end, is_judged=runs is not None)
        if runs is None:
            return
        if checkpoint.reentrant:
            for output in tensors_in([end.outputs]):  # in the forward, none has history
                (runs.again or runs.forward).add_result(output, may_be_scratch=end.recomputing)
        runs.is_whole = True
        if runs.again is None:
            if runs.caches:
                runs.caches.forward_ended()
            return
        forward, again = runs.forward, runs.again
        again.is_cut_short = end.has_raised or (not checkpoint.reentrant and len(again.results) >= len(forward.results))
        pairs = zip(forward.results, again.results, strict=False)
        flags = [flag for ours, theirs in pairs for flag in apart(ours, theirs, forward.tolerance)]
        # A reentrant checkpoint trains what its recomputation reads, even if the outputs happen to agree.
        trains_others = checkpoint.reentrant and forward.trained - again.trained and again.trained - forward.trained
        cached = runs.caches.difference(forward, tensors_in([end.outputs])) if runs.caches else None
        judge = partial(
            self._judge, Reporter(self._watch), checkpoint.site, forward, again, bool(trains_others), cached
        )
        self._pending.append((flags, judge))

    def _ask(self) -> None:
        """Not before the backward's end, since a write that `overwritten` names then is the better account."""
        pending, self._pending = self._pending, []
        for flags, judge in pending:
            self._watch.read_later(flags, judge)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is not None:
            return
        self._ask()
        last, self._last = self._last, None
        if last is None or not isinstance(end.error, Exception):
            return
        (site, runs, has_raised), reporter = last, Reporter(self._watch)
        is_refused = bool(RECOMPUTED_OTHERS.search(str(end.error)))
        if not (is_refused or has_raised) or (not is_refused and reporter.has_blamed(site)):
            return
        if runs and runs.again and (difference := first_difference(runs.forward, runs.again)):
            finding = wording.of_difference(difference, site, raised=True)
            reporter.report(replace(finding, releases=releases_of(finding.case) if is_refused else None))
        elif is_refused:
            reporter.report(wording.of_error(site, None if runs else reporter.closely_advice))

    def _judge(
        self,
        reporter: Reporter,
        site: Site | None,
        forward: Transcript,
        again: Transcript,
        is_sure: bool,
        cached: Difference | None,
        flags: list[float],
    ) -> None:
        if not (is_sure or cached or any(flags)) or reporter.has_blamed(site):
            return
        difference = None
        if not is_sure and any(flags) and not were_given_the_same(forward, again):
            self._watch.note(wording.OTHER_INPUTS)
        elif is_sure or any(flags):
            difference = first_difference(forward, again)
        if (difference := difference or cached) is None or reporter.has_blamed(difference.site, difference.shows_at):
            return
        # What is made only once is no cache, but a calibration or the like.
        line = difference.site and difference.site[:2]
        if not difference.is_doubtful or self._doubted.setdefault(line, reporter.step) != reporter.step:
            reporter.report(wording.of_difference(difference, site, raised=False))
