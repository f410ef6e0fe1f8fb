"""Find the saved spans that a write reaches, without visiting the thousands that it does not."""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort

from repros.explainer.detectors.overwritten.history import WriteHistory
from repros.watch.api import Span, WeakValues

_MOST_PERIODS = 4
_Ends = list[tuple[int, int, int]]  # one end of an interval, its other end, and its number


class Overlaps:
    """Histories of one storage, weakly held, sorted by both ends of their bounds.

    Strided spans, such as a cache's prefixes in all its heads, are told apart by their bounds within a period.
    """

    def __init__(self) -> None:
        self._histories: WeakValues[int, WriteHistory] = WeakValues()
        self._sorted: dict[int | None, tuple[_Ends, _Ends]] = {}
        self._numbers = itertools.count()
        self._usual_period: int | None = None

    def add(self, history: WriteHistory) -> None:
        number = next(self._numbers)
        self._histories[number], self._usual_period = history, history.span.period
        for period, (by_start, by_stop) in self._sorted.items():
            start, stop = history.span.bounds(period)
            insort(by_start, (start, stop, number))
            insort(by_stop, (stop, start, number))

    def forget_the_dead(self) -> None:
        self._sorted.clear()

    def _sorted_in(self, period: int | None) -> tuple[_Ends, _Ends]:
        if period not in self._sorted:
            if len(self._sorted) == _MOST_PERIODS:
                self._sorted.clear()
            by_start = sorted((*history.span.bounds(period), number) for number, history in self._histories.items())
            self._sorted[period] = by_start, sorted((stop, start, number) for start, stop, number in by_start)
        return self._sorted[period]

    def take(self, span: Span | None) -> list[WriteHistory]:
        """Remove and return those that `span` may overlap. None is all of the storage."""
        if span is None or not self._histories:
            taken = [history for _, history in self._histories.items()]
            self._histories.clear()
            self._sorted.clear()
            return taken
        period = span.period or self._usual_period
        (by_start, by_stop), (start, stop) = self._sorted_in(period), span.bounds(period)
        begun, over = bisect_left(by_start, (stop,)), bisect_left(by_stop, (start + 1,))
        # An overlap has begun before `stop`, and is not over by `start`. Search whichever are fewer.
        near = by_start[:begun] if begun <= len(by_stop) - over else [(a, b, n) for b, a, n in by_stop[over:]]
        taken = []
        for first, last, number in near:
            history = self._histories.get(number)
            if history is None or (first < stop and start < last and history.span.may_overlap(span)):
                del by_start[bisect_left(by_start, (first, last, number))]
                del by_stop[bisect_left(by_stop, (last, first, number))]
                if history is not None:
                    taken.append(history)
                    self._histories.pop(number)
        return taken
