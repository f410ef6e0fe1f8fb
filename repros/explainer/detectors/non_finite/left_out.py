"""A NaN that backward never meets: a check, the job's own or PyTorch's, left its batch out or stopped on it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from repros.explainer.detectors.non_finite.origins import Origin, Origins
from repros.explainer.reporter import Reporter
from repros.watch.api import TensorRecord, Watch, ancestry, events, flow_mark

_FEW = 3  # batches. One or two may be bad data
_MANY = 10  # whose gradients it mends, as with nan_to_num
_LAST_RESULTS = 6
_NOT_OF_VALUES = LookupError, NameError, AttributeError, TypeError, ImportError, OSError, KeyboardInterrupt


def _is_computed(made: TensorRecord) -> bool:
    return made.is_attached and made.op is not None and not made.is_update


def _history(roots: Sequence[TensorRecord]) -> set[TensorRecord]:
    return set(filter(_is_computed, ancestry(roots, stop_at=lambda made: made.is_update or not made.is_attached)))


class LeftOut:
    """`tell` is given the reporter, the origin, the harm, and whether that is a warning."""

    def __init__(
        self, watch: Watch, origins: Origins, tell: Callable[[Reporter, Origin | None, str, bool], object]
    ) -> None:
        self._watch, self._flow, self._origins, self._tell = watch, watch.follow(), origins, tell
        self._since = self._last_backward = flow_mark()
        self._roots: list[TensorRecord] = []  # of the latest step that had a backward
        self._is_over = True
        self._first: tuple[Reporter, Origin | None] | None = None
        self._counts = Counter[object]()  # by line
        self._is_told = self._is_scaled = False
        self._gradients: list[TensorRecord] = []  # of the latest backward, until a step follows it
        self._reporter: Reporter | None = None  # of the step that is open
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.Scaled, self._scaled)
        watch.on(events.StepEnd, self._step_end)

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None:
            self._ask_of_gradients(_FEW)
            self._last_backward = flow_mark()
            own = self._origins.records_of(start.roots) if self._watch.is_close() else []
            self._roots, self._is_over = own if self._is_over else self._roots + own, False
            self._reporter = Reporter(self._watch) if self._roots else None

    def _scaled(self, _: events.Scaled) -> None:
        self._is_scaled = True

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is None:
            self._gradients = [] if self._is_scaled or not end.start.accumulates else self._origins.gradients

    def _ask_of_gradients(self, limit: int) -> None:
        gradients, self._gradients = self._gradients, []
        if gradients and not self._is_told and self._watch.can_use_tensors():
            self._watch.read_later(self._origins.extremes(gradients), partial(self._gradients_read, gradients, limit))

    def _gradients_read(self, gradients: Sequence[TensorRecord], limit: int, extremes: list[float]) -> None:
        if not all(map(math.isfinite, extremes)) and not self._is_told:
            self._count(["gradients"], self._origins.trace(gradients), limit)

    def _step_end(self, _: events.StepEnd) -> None:
        self._ask_of_gradients(_MANY)
        self._ask_of_losses()

    def _ask_of_losses(self) -> None:
        since, self._since, self._is_over = self._since, flow_mark(), True
        made = [] if self._is_told else list(filter(_is_computed, self._flow.since(since)))
        if made and self._watch.can_use_tensors():
            inner = {parent for each in made for parent in each.parents}
            losses = self._origins.probed([each for each in made if each.size == 1 or each not in inner])
            self._watch.read_later(self._origins.extremes(losses), partial(self._losses_read, losses))

    def _unused(self, bad: Sequence[TensorRecord]) -> list[TensorRecord]:
        """A metric that is only logged shares its forward with a loss."""
        used = _history(self._roots) if bad else set()
        for made in ancestry(bad, stop_at=lambda each: each in used or not each.is_attached or each.is_update):
            if made.is_attached and not made.is_update and not used.isdisjoint(made.parents):
                used.add(made)
        return [each for each in bad if each not in used]

    def _masked(self, bad: Sequence[TensorRecord]) -> list[TensorRecord]:
        """Single numbers that a finite loss had all its history through, as after nan_to_num."""
        numbers = {each for each in bad if each.size == 1}
        if not numbers or not numbers.isdisjoint(self._roots):
            return []
        reached = ancestry(self._roots, stop_at=lambda each: each in numbers or not each.is_attached or each.is_update)
        return [] if any(each.parameter for each in reached) else [each for each in reached if each in numbers]

    def _losses_read(self, losses: Sequence[TensorRecord], extremes: list[float]) -> None:
        lows = zip(losses, extremes[::2], strict=True)
        found = [each for each, low in lows if math.isnan(low) or (math.isinf(low) and each.size == 1)]
        if not (bad := self._unused(found) or self._masked(found)):
            return
        if not ((origin := self._origins.trace(bad[:1])) and origin.is_constant):
            known = set(bad)
            self._count(
                [(each.site and each.site[:2], each.op) for each in bad if known.isdisjoint(each.parents)], origin
            )

    def _count(self, lines: Sequence[object], origin: Origin | None, limit: int = _FEW) -> None:
        self._first = self._first or (self._reporter or Reporter(self._watch), origin)
        self._counts.update(lines)
        self._watch.watch_closely(_FEW)
        if max(self._counts.values(), default=0) >= limit:
            self._is_told = True
            self._tell(*self._first, f"It spoiled {limit} or more batches, which the job left out or patched up.", True)

    def closing(self, has_failed: bool) -> None:
        self._reporter = None
        recent = self._origins.probed(list(filter(_is_computed, self._flow.since(self._last_backward))))
        may_explain = has_failed and not issubclass(self._watch.error_that_ends_it() or Exception, _NOT_OF_VALUES)
        if may_explain and (last := recent[-_LAST_RESULTS:]):
            self._watch.read_later(self._origins.extremes(last), partial(self._last_read, Reporter(self._watch), last))
        else:
            self._ask_of_losses()

    def _last_read(self, reporter: Reporter, last: Sequence[TensorRecord], extremes: list[float]) -> None:
        if bad := self._unused([each for each, low in zip(last, extremes[::2], strict=True) if math.isnan(low)]):
            self._tell(
                reporter, self._origins.trace(bad[:1]), "The job failed with it in the forward's last results.", False
            )
