"""Check the loss, the weights and GradScaler at each step, and tell a run of bad steps once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from repros.base import messages
from repros.base.text import listed
from repros.explainer.detectors.non_finite import wording
from repros.explainer.detectors.non_finite.buffers import Buffers
from repros.explainer.detectors.non_finite.left_out import LeftOut
from repros.explainer.detectors.non_finite.origins import Origin, Origins
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Site,
    TensorRecord,
    Watch,
    WeakMap,
    events,
    flow_mark,
    names_of,
    parameters_of,
    parts_in,
    parts_of,
    unobserved,
    values,
)

_LONG, _SHORT = 8, 3  # bad steps in a row that make a finding: while the job runs, and if it ends on them
_HOPELESS_SCALE = 2.0**-8


@dataclass
class _Step:
    reporter: Reporter
    backward: Site | None
    has_bad_loss: bool = False
    has_bad_gradient: bool = False
    has_update: bool = False
    has_raised: bool = False  # anomaly mode did
    skipped_at: float | None = None  # GradScaler's scale
    sources: list[TensorRecord] = field(default_factory=list)  # of what is bad, if it was watched closely


@dataclass
class _Run:
    """Bad steps in a row."""

    first: _Step
    origin: Origin | None = None
    length: int = 0
    bad_losses: int = 0
    scale: float | None = None
    skips: int = 0  # by GradScaler, in the whole job
    in_weights: bool = False
    is_told: bool = False


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow, self._ask = watch, watch.follow(), watch.read_later
        self._origins = Origins(watch)
        self._step: _Step | None = None
        self._run: _Run | None = None
        self._updated_since = flow_mark()  # what is newer is the optimizer's own work
        self._skips = 0
        self._is_open = self._is_scaled = self._has_trained = False
        # By optimizer, the ids of weights whose total may be inf: masks, and those whose elements are only large.
        self._excused: WeakMap[Any, set[int]] = WeakMap()
        on = watch.on
        on(events.Scaled, self._scaled)
        on(events.BackwardStart, self._backward_start)
        on(events.BackwardEnd, self._backward_end)
        on(events.OptimizerStep, self._stepping)
        on(events.OptimizerStepped, self._stepped)
        on(events.ScalerStepped, self._scaler_stepped)
        on(events.StepEnd, self._step_end)
        on(events.Closing, self._closing)
        on(events.Closed, self._closed)
        self._left_out = LeftOut(watch, self._origins, partial(self._tell_aside, lasts=False))
        self._buffers = Buffers(watch, self._origins, partial(self._tell_aside, lasts=True))

    def _scaled(self, _: events.Scaled) -> None:
        self._is_scaled = True

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is not None or not self._watch.can_use_tensors():
            return
        if self._step is None or not self._is_open:
            self._step, self._is_open = _Step(Reporter(self._watch), start.site), True
        for root in start.roots:
            if isinstance(root, Tensor) and root.numel() == 1:
                made = self._flow.of(root) if self._watch.is_close() else None
                with unobserved():  # the loss may yet be changed in place
                    zeros = [part * 0 for part in parts_of(root) if values.has_numbers(part)]
                self._ask(zeros, partial(self._loss_read, self._step, made))

    def _backward_end(self, end: events.BackwardEnd) -> None:
        self._updated_since = flow_mark()
        if self._step is not None and isinstance(end.error, RuntimeError) and messages.ANOMALY in str(end.error):
            self._step.has_raised = True

    def _loss_read(self, step: _Step, made: TensorRecord | None, zeros: list[float]) -> None:
        if any(map(math.isnan, zeros)):
            step.has_bad_loss = True
            step.sources += [made] if made else []

    def _weigh(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each part that holds numbers, and its total."""
        with unobserved():
            parts = [each for each in parts_in(parameters) if values.has_numbers(each)]
            return parts, values.totals(parts)

    def _stepping(self, event: events.OptimizerStep) -> None:
        self._updated_since = flow_mark()
        if self._excused.get(event.optimizer) is None and self._watch.can_use_tensors():
            excused = self._excused.put(event.optimizer, set())
            parts, totals = self._weigh(parameters_of(event.optimizer))
            ids = list(map(id, parts))
            self._ask(totals, lambda sums: excused.update(k for k, n in zip(ids, sums, strict=True) if math.isinf(n)))

    def _stepped(self, event: events.OptimizerStepped) -> None:
        if self._step is None or not self._watch.can_use_tensors():
            return
        self._step.has_update = True
        parts, totals = self._weigh([each for each in parameters_of(event.optimizer) if each.requires_grad])
        if (excused := self._excused.get(event.optimizer)) is None:
            excused = self._excused.put(event.optimizer, set())
        self._ask(totals, partial(self._weights_read, self._step, parts, excused, self._watch.is_close()))

    def _weights_read(
        self, step: _Step, parts: list[Tensor], excused: set[int], is_close: bool, totals: list[float]
    ) -> None:
        if math.isfinite(sum(totals)) or (self._run and self._run.is_told):
            step.has_bad_gradient |= not math.isfinite(sum(totals))
            return
        pairs = [(part, total) for part, total in zip(parts, totals, strict=True) if not math.isfinite(total)]
        suspects = [part for part, total in pairs if math.isnan(total) or id(part) not in excused]
        with unobserved():  # a total may overflow where no element has
            flags = values.read([torch.stack([each.isfinite().all(), _is_spoiled(each)]) for each in suspects])
        bad = [each for each, (is_finite, _) in zip(suspects, flags, strict=True) if not is_finite]
        sources = step.sources or ([*self._origins.records_of(bad), *self._origins.gradients] if is_close else [])
        origin = self._origins.trace(sources) if bad else None
        # An inf that the job has put there, to mask a logit, does no harm unless the loss or a gradient shows it.
        is_trained_in = origin is not None and (origin.is_gradient or origin.made.order > self._updated_since)
        if bad and (step.has_bad_loss or is_trained_in or any(is_spoiled for _, is_spoiled in flags)):
            step.has_bad_gradient, named = True, names_of(set(map(id, bad)))
            run = self._run = _Run(step, origin, in_weights=True)
            self._tell(run, f"It reached the weights{': ' + listed(named) if named else ''}.")
        else:
            excused.update(map(id, suspects))

    def _scaler_stepped(self, event: events.ScalerStepped) -> None:
        if self._step is not None and self._watch.can_use_tensors():
            with unobserved():
                scale = event.scale.clone()
            self._ask([scale, *event.overflows], partial(self._scaler_read, self._step, self._origins.gradients))

    def _scaler_read(self, step: _Step, gradients: list[TensorRecord], numbers: list[float]) -> None:
        scale, *overflows = numbers
        if any(overflows):
            step.skipped_at, step.sources = scale, step.sources or gradients
            if self._step is not None:  # a second optimizer's is read after its own step was judged
                self._step.skipped_at = scale

    def _step_end(self, _: object) -> None:
        if self._step is None or not self._is_open:
            return
        step, self._is_open = self._step, False
        # With no step to show the harm, a gradient is all that there is to check.
        gradients = [] if step.has_update or self._is_scaled else self._origins.gradients
        self._ask(self._origins.extremes(gradients), partial(self._judge, step, gradients))

    def _judge(self, step: _Step, gradients: list[TensorRecord], extremes: list[float]) -> None:
        if not all(map(math.isfinite, extremes)):
            step.has_bad_gradient, step.sources = True, step.sources or gradients
        if not (step.has_bad_loss or step.has_bad_gradient or step.skipped_at is not None):
            self._end_run()
            self._has_trained = True
            return
        run = self._run = self._run or _Run(step)
        if run.is_told:
            return
        if step.has_bad_loss:
            self._watch.set_pending(self, True)
        run.length, run.bad_losses, run.scale = run.length + 1, run.bad_losses + step.has_bad_loss, step.skipped_at
        # What overflows at a high scale says little, so the latest is kept.
        is_settled = run.origin and (run.bad_losses > 1 or not self._is_scaled)
        if step.sources and (step.has_bad_loss or not run.bad_losses) and not is_settled:
            run.origin = self._origins.trace(step.sources) or run.origin
        self._skips = run.skips = self._skips + (run.scale is not None)
        is_low = run.scale is not None and run.scale <= 1
        if (step.has_bad_loss and not run.origin) or (not run.bad_losses and (run.length > 1 or is_low)):
            self._watch.watch_closely(_SHORT if is_low else 1)
        if run.bad_losses >= _LONG or (run.skips >= _LONG and run.scale is not None and run.scale < _HOPELESS_SCALE):
            self._tell(run, _harm(run))

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run and not run.is_told and (run.bad_losses or run.scale is None or (run.skips >= _LONG and run.scale < 1)):
            self._tell(run, _harm(run), is_warning=True)

    def _closing(self, event: events.Closing) -> None:
        self._step_end(event)
        self._buffers.ask()
        self._left_out.closing(event.has_failed)

    def _closed(self, event: events.Closed) -> None:
        if (run := self._run) and not run.is_told:
            if self._has_ended_badly(run) or (event.has_failed and run.scale is None):
                self._tell(run, _harm(run))
            self._end_run()

    def _tell_aside(self, reporter: Reporter, origin: Origin | None, harm: str, is_warning: bool, lasts: bool) -> None:
        """Of a NaN that backward never met."""
        if self._run is None or (lasts and not self._run.is_told):
            self._tell(_Run(_Step(reporter, None), origin, in_weights=lasts), harm, is_warning)

    def _has_ended_badly(self, run: _Run) -> bool:
        if run.bad_losses:  # an optimizer that has stepped before may have been about to leave this batch out
            return run.bad_losses >= _SHORT or not self._has_trained or not run.first.reporter.has_optimizer
        if run.scale is None:
            return False
        return (run.length >= _LONG and run.scale <= 1) or (run.length >= _SHORT and _is_beyond_scaling(run.origin))

    def _tell(self, run: _Run, harm: str, is_warning: bool = False) -> None:
        run.is_told, step = True, run.first
        self._watch.set_pending(self, False)
        site = run.origin.made.site if run.origin else None
        if step.reporter.is_new(wording.NonFinite, site or step.backward, is_warning):
            lasts = run.in_weights or (run.scale is not None and run.length >= _SHORT)
            manner = {"is_warning": is_warning, "silent": not step.has_raised, "passing": not lasts}
            step.reporter.report(wording.finding(step.reporter, harm, run.origin, step.backward, **manner))


def _is_spoiled(weight: Tensor) -> Tensor:
    """It holds a NaN, or its gradient is not finite."""
    has_nan, gradient = weight.isnan().any(), weight.grad if weight.is_leaf else None
    return has_nan if gradient is None or not values.has_numbers(gradient) else has_nan | ~gradient.isfinite().all()


def _is_beyond_scaling(origin: Origin | None) -> bool:
    """Only float16 overflows for the scale's sake. A custom Function, whose name has no digit, may use it inside."""
    return origin is not None and origin.dtype is not torch.float16 and (origin.made.op or " ")[-1].isdigit()


def _harm(run: _Run) -> str:
    steps = f"{run.length} steps in a row" if run.length > 1 else "one step"
    reached = "It reached the loss" if run.bad_losses else "It reached the gradients"
    if run.scale is None:
        return f"{reached} in {steps}."
    skipped = steps if run.skips <= run.length else f"{run.skips} steps in all"
    return f"{reached}, and GradScaler skipped {skipped}, the last at a scale of {run.scale:g}."
