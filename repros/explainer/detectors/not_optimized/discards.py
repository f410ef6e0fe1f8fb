"""The weights move, but most backward passes are cleared with no step: it, or zero_grad, is in the wrong loop."""

from __future__ import annotations

from repros.explainer.detectors.not_optimized import wording
from repros.explainer.detectors.not_optimized.optimizers import Optimizers, Pass
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, Watch, events, parameters_of

_ENOUGH = 10  # passes
_MOST = 0.6  # of all. Sharpness-aware minimisation clears half, once it has used them


class Discards:
    def __init__(self, watch: Watch, optimizers: Optimizers) -> None:
        self._watch, self._optimizers = watch, optimizers
        self._passes = self._discarded = self._discarded_by_last_step = 0
        self._lead = 0  # steps that followed a discard, less those that did not: a study of gradients ends
        self._latest: Site | None = None  # the backward that no step has followed yet
        self._cleared: Site | None = None  # since then
        self._first: tuple[Pass, Site] | None = None
        self._is_by_hand = False  # a step had gradients that the job had put together, from the passes that it cleared
        self._gradients: list[int] = []
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.GradientsCleared, self._gradients_cleared)
        watch.on(events.OptimizerStep, self._stepping)
        watch.on(events.ScalerStepped, self._scaler_stepped)

    def _gradients_now(self) -> list[int]:
        return [id(each.grad) for optimizer, _ in self._optimizers.newest() for each in parameters_of(optimizer)[-2:]]

    def _is_training(self) -> bool:
        names = (next(iter(holder.names.values()), None) for _, holder in self._optimizers.newest())
        return any(each and each.is_training for each in names)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is not None or not end.start.accumulates or end.error is not None:
            return
        if self._latest and self._cleared and self._is_training():
            self._discarded += 1
            self._first = self._first or (Pass(Reporter(self._watch), self._latest, self._passes), self._cleared)
        self._passes, self._latest, self._cleared = self._passes + 1, end.start.site, None
        self._gradients = self._gradients_now() if self._first else []

    def _gradients_cleared(self, _: events.GradientsCleared) -> None:
        if self._latest:
            self._cleared = self._watch.here()

    def _stepping(self, _: events.OptimizerStep) -> None:
        if self._latest and self._gradients:
            self._is_by_hand |= self._cleared is not None or self._gradients != self._gradients_now()
        if self._latest:
            self._lead += 1 if self._discarded > self._discarded_by_last_step else -1
        self._latest, self._discarded_by_last_step = None, self._discarded

    def _scaler_stepped(self, _: events.ScalerStepped) -> None:
        """A step that it skips is meant to be."""
        self._latest = None

    def judge(self) -> None:
        is_usual = self._lead > 0 and self._discarded >= max(_ENOUGH, _MOST * self._passes)
        moving = [each for each in self._optimizers.recent if each.has_moved]
        if self._first and moving and is_usual and not self._is_by_hand:
            wording.of_discards(moving[-1], *self._first, f"{self._discarded} of {self._passes}")
