"""Compare what backward gets from a recomputation with what the forward made."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from repros.base.messages import RECOMPUTED_OTHERS
from repros.explainer.detectors.recompute_differs import wording
from repros.explainer.detectors.recompute_differs.buffers import Buffers
from repros.explainer.detectors.recompute_differs.transcript import Transcript, apart, first_difference
from repros.explainer.releases import releases_of
from repros.explainer.reporter import Reporter
from repros.watch.api import Flag, OnRead, Site, Watch, events, tensors_in


@dataclass
class _Runs:
    forward: Transcript
    is_whole: bool = False  # the forward has ended
    again: Transcript | None = None


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        watch.follow()
        self._last: tuple[Site | None, _Runs | None, bool] | None = None  # recomputation, and whether it raised
        self._pending: list[tuple[list[Flag], OnRead]] = []
        self._buffers, self._has_checkpoints = Buffers(watch), False  # first, since its account is the better one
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
            # The user's hooks may store the inputs with less precision, on purpose.
            if watch.is_close() and not watch.has_user_hooks():
                runs = attached[self] = _Runs(Transcript(watch, start.arguments))
                self._watch.in_checkpoint(start, runs.forward.add)
        elif self in attached and attached[self].is_whole:
            again = attached[self].again = Transcript(watch, start.arguments)
            self._watch.in_checkpoint(start, again.add)
        else:  # a backward inside the function recomputes a part of it
            attached.pop(self, None)

    def _save(self, save: events.Save) -> None:
        if save.checkpoints and save.saved.hooks == "checkpoint" and (runs := save.checkpoints[-1].attached.get(self)):
            is_unfilled = save.during is not None and save.during.operator.fills_own_saves
            (runs.again or runs.forward).add_result(None if is_unfilled else save.tensor)

    def _checkpoint_end(self, end: events.CheckpointEnd) -> None:
        checkpoint, runs = end.checkpoint, end.checkpoint.attached.get(self)
        if end.recomputing:
            self._last = checkpoint.site, runs, end.has_raised
        if runs is None:
            return
        if checkpoint.reentrant:
            for output in tensors_in([end.outputs]):  # in the forward, none has history
                (runs.again or runs.forward).add_result(output, may_be_scratch=end.recomputing)
        runs.is_whole = True
        if runs.again is None:
            return
        forward, again = runs.forward, runs.again
        again.is_cut_short = end.has_raised or (not checkpoint.reentrant and len(again.results) >= len(forward.results))
        pairs = zip(forward.results, again.results, strict=False)
        flags = [flag for ours, theirs in pairs for flag in apart(ours, theirs, forward.tolerance)]
        # A reentrant checkpoint trains what its recomputation reads, even if the outputs happen to agree.
        trains_others = checkpoint.reentrant and forward.trained - again.trained and again.trained - forward.trained
        judge = partial(_judge, Reporter(self._watch), checkpoint.site, forward, again, bool(trains_others))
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
    reporter: Reporter, site: Site | None, forward: Transcript, again: Transcript, is_sure: bool, flags: list[float]
) -> None:
    if (is_sure or any(flags)) and not reporter.has_blamed(site):
        difference = first_difference(forward, again)
        if difference and not reporter.has_blamed(difference.site, difference.shows_at):
            reporter.report(wording.of_difference(difference, site, raised=False))
