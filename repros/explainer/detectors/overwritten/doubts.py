"""Reads that may have been of changed values, kept until their flags can be read together."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from repros.explainer.detectors.overwritten import wording
from repros.explainer.detectors.overwritten.entry import Suspicion, Taint
from repros.explainer.detectors.overwritten.trail import Written
from repros.watch.blocks import Audience
from repros.watch.core import Runtime
from repros.watch.values import Flag

_MOST = 20_000  # a job that never steps its optimizer must not pile them up


class _Doubt(NamedTuple):
    taint: Taint
    reader: str | None
    audience: Audience
    besides: Written | None  # the write that made PyTorch raise at this read


def _culprit(suspicion: Suspicion, truth: dict[int, bool]) -> Written | None:
    """The write from which on things stayed wrong, which need not be the first."""
    culprit = None
    for write, is_wrong in reversed(suspicion.changes):
        if not truth[id(is_wrong)]:
            break
        culprit = write
    return culprit


class Doubts:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pending: list[_Doubt] = []
        self.are_pressing = False

    def add(self, taint: Taint, reader: str | None, besides: Written | None = None) -> None:
        self._pending.append(_Doubt(taint, reader, self._runtime.audience(), besides))
        self._runtime.unsettled.add(self)
        # A kernel or a pointer that only reads is routine. An operator's write to a saved tensor is not.
        writes = [write for origin in taint.origins for write, _ in origin.changes]
        self.are_pressing |= any(write and not write.is_opaque for write in writes) or len(self._pending) > _MOST

    def ask(self) -> None:
        """Have them judged when the device is next read."""
        if not self._pending or self._runtime.is_capturing():
            return
        doubts, self._pending, self.are_pressing = self._pending, [], False
        flags = [doubt.taint.is_wrong for doubt in doubts]
        flags += [flag for doubt in doubts for origin in doubt.taint.origins for _, flag in origin.changes]
        self._runtime.readings.ask(flags, partial(_judge, doubts, flags))
        self._runtime.unsettled.discard(self)


def _judge(doubts: list[_Doubt], flags: list[Flag], numbers: list[float]) -> None:
    truth = {id(flag): bool(number) for flag, number in zip(flags, numbers, strict=True)}
    for taint, reader, audience, besides in doubts:
        origin = next((each for each in taint.origins if truth[id(each.is_wrong)]), None)
        if origin is not None and truth[id(taint.is_wrong)]:
            culprit = _culprit(origin, truth)
            if besides is None or (culprit is not None and culprit.order < besides.order):
                wording.report(audience, origin.site, origin.span, culprit, reader, not besides, origin.shard)
