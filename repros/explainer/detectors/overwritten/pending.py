"""Reads that may have been of changed values, kept until their flags can be read together."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from repros.explainer.detectors.overwritten import wording
from repros.explainer.detectors.overwritten.entry import Suspicion, Taint
from repros.explainer.detectors.overwritten.history import WriteRecord
from repros.explainer.reporter import Reporter
from repros.watch.api import Flag, Watch

_MOST = 20_000  # a job that never steps its optimizer must not pile them up


class _PendingCheck(NamedTuple):
    taint: Taint
    reader: str | None
    reporter: Reporter
    besides: WriteRecord | None  # the write that made PyTorch raise at this read


def _culprit(suspicion: Suspicion, truth: dict[int, bool]) -> WriteRecord | None:
    """The write from which on things stayed wrong, which need not be the first."""
    culprit = None
    for write, is_wrong in reversed(suspicion.changes):
        if not truth[id(is_wrong)]:
            break
        culprit = write
    return culprit


class PendingChecks:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._pending: list[_PendingCheck] = []
        self.are_pressing = False

    def add(self, taint: Taint, reader: str | None, besides: WriteRecord | None = None) -> None:
        self._pending.append(_PendingCheck(taint, reader, Reporter(self._watch), besides))
        self._watch.set_pending(self, True)
        self.are_pressing |= not taint.is_routine or len(self._pending) > _MOST

    def ask(self) -> None:
        """Have them judged when the device is next read."""
        if not self._pending or not self._watch.can_use_tensors():
            return
        checks, self._pending, self.are_pressing = self._pending, [], False
        flags = [check.taint.is_wrong for check in checks]
        flags += [flag for check in checks for origin in check.taint.origins for _, flag in origin.changes]
        self._watch.read_later(flags, partial(_judge, checks, flags))
        self._watch.set_pending(self, False)


def _judge(checks: list[_PendingCheck], flags: list[Flag], numbers: list[float]) -> None:
    truth = {id(flag): bool(number) for flag, number in zip(flags, numbers, strict=True)}
    for taint, reader, reporter, besides in checks:
        wrong = (each for each in taint.origins if truth[id(each.is_wrong)])
        origin = min(wrong, key=lambda each: each.circumstances.doubt is not None, default=None)
        if origin is not None and truth[id(taint.is_wrong)]:
            culprit = _culprit(origin, truth)
            if besides is None or (culprit is not None and culprit.order < besides.order):
                seen = origin.circumstances
                wording.report(reporter, origin.site, origin.span, culprit, reader, seen, not besides, origin.shard)
