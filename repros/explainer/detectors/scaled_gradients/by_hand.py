"""Clipping that is written by hand, in or out of place, after backward or in a hook. It is known by its result.

A clamp leaves a largest element that is exactly its limit. Clipping by norm leaves the same norm in each step, which is
a round number, or comes by a factor that differs. Every operator must be seen, so only some steps are looked at.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from repros.explainer.detectors.scaled_gradients import wording
from repros.watch.api import (
    Site,
    Span,
    Watch,
    events,
    in_backward,
    is_in_a_built_in_node,
    is_readable,
    key_of,
    unobserved,
    values,
)

_CLAMPS = {"clamp", "hardtanh"}
_SCALES = {"mul", "div"}
_FIRST, _MOST_SKIPPED, _EVERY = 4, 32, 256  # steps: the first few that do not overflow, and then two in so many
_PASSES = 2  # of a step, whose hooks are watched
_MOST_HEARD = 50_000  # operators in a row
_DRASTIC = 0.01  # a factor
_SAME, _OTHER = 1e-5, 1e-3  # as a share


@dataclass
class _Line:
    site: Site | None
    in_backward: bool
    limit: float | None  # of a clamp
    is_uneven: bool = False  # each row has a factor of its own, as in adaptive clipping
    numbers: list[Tensor] = field(default_factory=list)  # each result's largest element, or else the first factor
    results: list[Span] = field(default_factory=list)


def _number(operand: object) -> float | None:
    return float(operand) if isinstance(operand, int | float) and not isinstance(operand, bool) else None


class ByHand:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._end: Callable[[], None] | None = None
        self._lines: dict[object, _Line] = {}
        self._steps = self._whole_steps = self._passes = self._heard = 0
        self._is_over = False
        self._gradients: set[int] = set()  # the storages that this backward has made, or a hook from those
        self._earlier: dict[int, tuple[float, dict[object, float]]] = {}  # by optimizer: the norm, and the factors

    def _is_due(self) -> bool:
        is_early = self._whole_steps < _FIRST and self._steps < _MOST_SKIPPED
        return (is_early or self._steps % _EVERY < 2) and self._watch.can_see_operators()

    @property
    def is_listening(self) -> bool:
        return self._end is not None

    def _listen(self, is_on: bool) -> None:
        self._heard = 0
        if is_on and not self._end:
            self._end = self._watch.during(events.Operation, self._operation)
        elif self._end and not is_on:
            self._end()
            self._end = None

    def backward_starts(self) -> None:
        if self._is_over:
            self._lines, self._steps, self._passes, self._is_over = {}, self._steps + 1, 0, False
        self._passes, self._gradients = self._passes + 1, set()
        self._listen(self._passes <= _PASSES and self._watch.may_have_gradient_hooks() and self._is_due())

    def backward_ended(self) -> None:
        self._listen(self._is_due())

    def step_ended(self) -> None:
        """Another optimizer's gradients may yet be clipped."""
        self._is_over = True

    def _is_a_hooks_work(self, operation: events.Operation) -> bool:
        """Whether Python has run it on a gradient, and not on something from the forward."""
        is_built_in, made = is_in_a_built_in_node(), set(map(key_of, operation.outputs))
        has_a_gradient = not self._gradients.isdisjoint(map(key_of, [*operation.read, *operation.targets]))
        if (is_built_in or has_a_gradient) and not self._watch.checkpoints:
            self._gradients |= made
        else:
            self._gradients -= made
        return has_a_gradient and not is_built_in

    def _operation(self, operation: events.Operation) -> None:
        self._heard += 1
        if self._heard > _MOST_HEARD or (
            not in_backward() and any(each.requires_grad for each in operation.outputs) and not operation.targets
        ):
            self._listen(False)  # the next forward has begun, or the training is over
        is_hooks = in_backward() and self._is_a_hooks_work(operation)
        name, (args, kwargs) = operation.operator.name.split(".")[1].removeprefix("_foreach").strip("_"), operation.call
        if name not in _CLAMPS | _SCALES or self._watch.checkpoints or (in_backward() and not is_hooks):
            return
        results = [each for each in operation.outputs if is_readable(each) and values.has_numbers(each)]
        operands = [*args, *kwargs.values()]
        if not results or any(each.requires_grad for each in results) or not self._watch.can_use_tensors():
            return
        site = self._watch.here()
        limits = [abs(number) for each in operands if (number := _number(each))]
        if name in _CLAMPS and not (len(limits) == 2 and limits[0] == limits[1]):  # an epsilon's, or a factor's
            return
        new = _Line(site, in_backward(), limits[0] if name in _CLAMPS else None)
        line = self._lines.setdefault((site and (*site[:2], site.inside), name), new)
        with unobserved():
            line.results += (
                [] if line.in_backward else [Span(each) for each in (*results, *operation.read) if is_readable(each)]
            )
            if line.limit is not None:
                line.numbers += [each.abs().amax() for each in results]
            elif not line.numbers and any(each.numel() > 1 for each in results):
                line.numbers += _factor(operands)
                if (
                    name == "mul"
                    and not line.numbers
                    and isinstance(operands[1], Tensor)
                    and values.has_numbers(operands[1])
                ):
                    line.is_uneven, line.numbers = True, [operands[1].abs().amax()]

    def unscaling(self, key: int, gradients: Sequence[Tensor], scale: Tensor, unscaled: wording.Unscaled) -> None:
        if not self.is_listening:
            return
        keys = set(map(key_of, gradients))
        lines = {
            name: each
            for name, each in self._lines.items()
            if each.numbers and (each.in_backward or any(span.key in keys for span in each.results))
        }
        touched = {span.key for each in lines.values() for span in each.results}
        own = [each for each in gradients if key_of(each) in touched] or gradients
        with unobserved():
            norms = [torch.linalg.vector_norm(each, dtype=torch.float64).to(scale.device) for each in own if lines]
            norms = norms or [each.double() for each in values.totals(gradients[-1:])]  # only to see an overflow
            total = torch.stack(norms).norm() if norms else scale * 0
        numbers = [scale, total, *(number for each in lines.values() for number in each.numbers)]
        self._watch.read_later(numbers, partial(self._read, key, lines, unscaled))

    def _read(self, key: int, lines: dict[object, _Line], unscaled: wording.Unscaled, numbers: list[float]) -> None:
        scale, norm, *rest = numbers
        (norm_before, before), factors = self._earlier.pop(key, (math.nan, {})), dict[object, float]()
        for name, line in lines.items():
            own, rest = rest[: len(line.numbers)], rest[len(line.numbers) :]
            if line.is_uneven:
                if not line.in_backward and 0 < own[0] < _DRASTIC and norm < math.inf:
                    wording.judge(unscaled, scale, line.site, norm, is_sure=False)
            elif line.limit is None:
                factors[name] = own[0]
            elif any(math.isclose(each, line.limit, rel_tol=_OTHER) for each in own):
                wording.judge(unscaled, scale, line.site, line.limit, line.in_backward)
        changes = {name: abs(each / before[name] - 1) for name, each in factors.items() if before.get(name)}
        if 0 < norm < math.inf and (scaling := [name for name in factors if factors[name] != 1]):
            varied = [name for name in scaling if changes.get(name, 0) > _OTHER]
            line, tolerance = lines[(varied or scaling)[-1]], max([_SAME, *(changes[k] * _OTHER for k in varied[-1:])])
            is_same = math.isclose(norm, norm_before, rel_tol=min(tolerance, _OTHER))
            if (is_same and varied) or math.isclose(norm, float(f"{norm:.1e}"), rel_tol=_SAME / 10):
                wording.judge(unscaled, scale, line.site, norm, line.in_backward, is_sure=is_same)
        if math.isfinite(norm):
            self._earlier[key], self._whole_steps = (norm, factors), self._whole_steps + 1


def _factor(operands: Sequence[object]) -> list[Tensor]:
    for each in operands:
        if isinstance(each, Tensor) and each.numel() == 1 and is_readable(each):
            return [each.clone()]
        if (number := _number(each)) is not None:
            return [torch.tensor(number, device="cpu")]
    return []
