"""Gradients are clipped while GradScaler's scale is still on them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from repros.explainer.findings import Finding
from repros.explainer.places import place
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Site,
    Watch,
    clipping_limit,
    events,
    flow_mark,
    in_backward,
    key_of,
    parameters_of,
    parts_in,
    unobserved,
    values,
)

_MULTIPLIES = ("aten.mul_.", "aten._foreach_mul_.")
_CLAMPS = ("aten.clamp_", "aten._foreach_clamp_")
_NORMS = ("aten.linalg_vector_norm.", "aten._foreach_norm.", "aten.norm.", "aten.sqrt.")
# A limit that is this share of the scale has been multiplied by it: if the job has asked for the scale, and if not.
_SCALED_IF_KNOWN, _SCALED = 1e-3, 0.1


@dataclass(frozen=True, kw_only=True)
class ScaledGradients(Finding):
    kind = "scaled-gradients"
    headline = "gradients were clipped while GradScaler's scale was still on them"

    def identity(self) -> tuple[object, ...]:
        clip = self.at[0][1] or {}
        return self.kind, clip.get("file"), clip.get("line")


class _Clip(NamedTuple):
    site: Site | None
    keys: set[int]
    limit: float | None  # not known where the norm is clipped by hand
    factors: list[Tensor]  # by how much it shrank them


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow = watch, watch.follow()
        self._has_scaler = self._will_be_scaled = self._is_scaled = False
        self._since = flow_mark()
        self._clips: dict[object, _Clip] = {}  # by line, since the last backward
        self._unscaled: set[int] = set()
        watch.on(events.Scaled, self._scaled)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.Unscaling, self._unscaling)

    def _scaled(self, _: events.Scaled) -> None:
        if not self._has_scaler:  # only now, since each handler of writes slows every step
            self._watch.on(events.Write, self._write)
        self._has_scaler = self._will_be_scaled = True

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is None:
            self._is_scaled, self._will_be_scaled = self._will_be_scaled, False
            self._clips, self._unscaled, self._since = {}, set(), flow_mark()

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
            measured = (self._clamp if write.operator.name.startswith(_CLAMPS) else self._multiply)(targets, operands)
        if measured:
            site = self._watch.here()
            clip = self._clips.setdefault(site and site[:2], _Clip(site, set(), measured[0], []))
            clip.keys.update(map(key_of, targets))
            clip.factors.extend(measured[1])

    def _clamp(self, targets: list[Tensor], bounds: list[object]) -> tuple[float, list[Tensor]] | None:
        limits = [abs(each) for each in bounds if isinstance(each, int | float) and each]
        if not limits:
            return None
        return limits[0], [limits[0] / each.abs().amax().float() for each in targets if values.has_numbers(each)]

    def _multiply(self, targets: list[Tensor], operands: list[object]) -> tuple[float | None, list[Tensor]] | None:
        factor, limit = operands[0], clipping_limit()
        if limit is None and not self._has_taken_a_norm():
            return None
        if isinstance(factor, Tensor):
            return limit, [each.clone() for each in parts_in([factor]) if each.numel() == 1]
        return (limit, [targets[0].new_full((), factor)]) if isinstance(factor, float) else None

    def _has_taken_a_norm(self) -> bool:
        newer = self._flow.since(self._since) if self._watch.is_close() else []
        return any(made.op and made.op.startswith(_NORMS) for made in newer)

    def _unscaling(self, event: events.Unscaling) -> None:
        """Only now is it sure that the scale was still on: a job may take it off by hand."""
        gradients = [each.grad for each in parameters_of(event.optimizer) if each.grad is not None]
        keys = set(map(key_of, parts_in(gradients)))
        self._unscaled |= keys
        for clip in self._clips.values():
            if clip.keys & keys:
                with unobserved():
                    scale = event.scale.clone()
                judge = partial(_judge, Reporter(self._watch), clip, self._watch.here(), event.is_scale_known)
                self._watch.read_later([scale, *clip.factors], judge)


def _judge(reporter: Reporter, clip: _Clip, unscaled: Site | None, is_scale_known: bool, numbers: list[float]) -> None:
    scale, *factors = numbers
    if scale <= 1 or not any(0 < each < 1 for each in factors):
        return
    if clip.limit is None and is_scale_known:
        return
    if clip.limit is not None and clip.limit >= scale * (_SCALED_IF_KNOWN if is_scale_known else _SCALED):
        return
    if reporter.is_new(ScaledGradients, clip.site):
        limit = "its limit" if clip.limit is None else f"a limit of {clip.limit:g}"
        finding = ScaledGradients(
            silent=True,
            is_warning=clip.limit is None,
            at=[("clipped", place(clip.site)), ("unscaled", place(unscaled))],
            cause=f"They were {scale:g} times their true size when they were cut down to {limit}. They were then "
            f"divided by the scale, so the limit in effect is {scale:g} times too small.",
            advice="Clip once, after the step's last backward, and call scaler.unscale_(optimizer) just before that.",
            case="clip-before-unscale",
        )
        reporter.report(finding)
