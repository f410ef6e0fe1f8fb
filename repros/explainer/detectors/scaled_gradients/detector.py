"""See clip_grad_norm_ and clamps in place in every step, and judge them once GradScaler takes the scale off."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from torch import Tensor

from repros.explainer.detectors.scaled_gradients import wording
from repros.explainer.detectors.scaled_gradients.by_hand import ByHand
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Site,
    Watch,
    clipping_limit,
    events,
    in_backward,
    key_of,
    parameters_of,
    parts_in,
    unobserved,
    values,
)

_MULTIPLIES = ("aten.mul_.", "aten._foreach_mul_.")
_CLAMPS = ("aten.clamp_", "aten._foreach_clamp_")


class _Clip(NamedTuple):
    site: Site | None
    keys: set[int]
    limit: float
    factors: list[Tensor]  # by how much it shrank them


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._by_hand = watch, ByHand(watch)
        self._has_scaler = self._will_be_scaled = self._is_scaled = False
        self._clips: dict[object, _Clip] = {}  # by line, since the last backward
        self._unscaled: set[int] = set()
        watch.on(events.Scaled, self._scaled)
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.Unscaling, self._unscaling)

    def _scaled(self, _: events.Scaled) -> None:
        if not self._has_scaler:  # only now, since each handler of writes slows every step
            self._watch.on(events.Write, self._write)
            self._watch.on(events.StepEnd, lambda _: self._by_hand.step_ended())
        self._has_scaler = self._will_be_scaled = True

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None and self._will_be_scaled:
            self._by_hand.backward_starts()

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is None:
            self._is_scaled, self._will_be_scaled = self._will_be_scaled, False
            self._clips, self._unscaled = {}, set()
            if self._is_scaled:
                self._by_hand.backward_ended()

    def _write(self, write: events.Write) -> None:
        if not self._is_scaled or not write.call or not write.operator.name.startswith(_MULTIPLIES + _CLAMPS):
            return
        targets = [each for each in parts_in(write.targets) if key_of(each) not in self._unscaled]
        if (
            not targets
            or any(each.requires_grad for each in targets)
            or in_backward()
            or not self._watch.can_use_tensors()
        ):
            return
        operands = [*write.call[0][1:], *write.call[1].values()]
        with unobserved():
            measured = (_clamp if write.operator.name.startswith(_CLAMPS) else _multiply)(targets, operands)
        if measured:
            site = self._watch.here()
            clip = self._clips.setdefault(site and site[:2], _Clip(site, set(), measured[0], []))
            clip.keys.update(map(key_of, targets))
            clip.factors.extend(measured[1])

    def _unscaling(self, event: events.Unscaling) -> None:
        """Only now is it sure that the scale was still on: a job may take it off by hand."""
        gradients = parts_in([each.grad for each in parameters_of(event.optimizer) if each.grad is not None])
        keys = set(map(key_of, gradients))
        if keys <= self._unscaled or not self._watch.can_use_tensors():
            return
        self._unscaled |= keys
        clips = [clip for clip in self._clips.values() if clip.keys & keys]
        if not (clips or self._by_hand.is_listening):
            return
        unscaled = wording.Unscaled(Reporter(self._watch), self._watch.here(), event.is_scale_known)
        with unobserved():
            scale = event.scale.clone()
        for clip in clips:
            self._watch.read_later([scale, *clip.factors], partial(_judge, unscaled, clip))
        self._by_hand.unscaling(id(event.optimizer), list(filter(values.has_numbers, gradients)), scale, unscaled)


def _clamp(targets: list[Tensor], bounds: list[object]) -> tuple[float, list[Tensor]] | None:
    limits = [abs(each) for each in bounds if isinstance(each, int | float) and each]
    if not limits:
        return None
    return limits[0], [limits[0] / each.abs().amax().float() for each in targets if values.has_numbers(each)]


def _multiply(targets: list[Tensor], operands: list[object]) -> tuple[float, list[Tensor]] | None:
    factor, limit = operands[0], clipping_limit()
    if limit is None or not isinstance(factor, Tensor):
        return None
    return limit, [each.clone() for each in parts_in([factor]) if each.numel() == 1]


def _judge(unscaled: wording.Unscaled, clip: _Clip, numbers: list[float]) -> None:
    scale, *factors = numbers
    if any(0 < each < 1 for each in factors):
        wording.judge(unscaled, scale, clip.site, clip.limit)
