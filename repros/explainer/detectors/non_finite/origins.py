"""In a closely watched step, keep the extremes of each tensor and gradient, so that a NaN can be traced back."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repros.watch.api import (
    MADE_IN_BACKWARD,
    TensorRecord,
    Watch,
    ancestry,
    events,
    leaf_of,
    nodes_from,
    number_of,
    unobserved,
    values,
)

_FINITE, _INF, _NAN = range(3)
# An inf that one of these makes is a constant, as in a mask.
_CONSTANT = ("fill", "full", "where", "scalar_tensor", "index_put", "constant_pad", "scatter")


class _Probe(NamedTuple):
    low: Tensor
    high: Tensor
    is_gradient: bool = False
    forward: TensorRecord | None = None  # of a gradient: what its node made in the forward


class Input(NamedTuple):
    shape: list[int]
    dtype: torch.dtype | None = None  # these are known of floating-point tensors
    low: float | None = None
    high: float | None = None


class Origin(NamedTuple):
    made: TensorRecord
    is_nan: bool
    is_gradient: bool
    dtype: torch.dtype
    turned: TensorRecord | None = None  # what made a NaN of this inf
    mask: TensorRecord | None = None  # the constant inf that this made a NaN of
    inputs: Sequence[Input] = ()  # of the operator, in the forward

    @property
    def is_constant(self) -> bool:
        op = self.made.op
        return not self.is_nan and not self.turned and (op is None or any(word in op for word in _CONSTANT))


class _Pass(NamedTuple):
    incoming: defaultdict[Any, list[TensorRecord]]  # each node's gradients
    leaves: list[Any]
    handles: list[Any]


class Origins:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow = watch, watch.follow()
        self.gradients: list[TensorRecord] = []  # of the leaves of the last backward
        self._passes: list[_Pass] = []
        self._inner: dict[Any, list[TensorRecord]] = {}  # by node: the gradients that its own backward gave
        watch.on(events.TensorMade, lambda event: self._probe(event.record, event.tensor))
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)

    def _probe(
        self, made: TensorRecord, tensor: Tensor, is_gradient: bool = False, forward: TensorRecord | None = None
    ) -> None:
        if values.has_numbers(tensor):
            with unobserved():
                made.attached[self] = _Probe(*values.extremes(tensor), is_gradient, forward)

    def _backward_start(self, start: events.BackwardStart) -> None:
        """Built-in nodes run no operator that we see, so each gets a hook."""
        if start.inside is None:
            self.gradients = []
        if not self._watch.is_close():
            return
        own = start.attached[self] = _Pass(defaultdict(list), [], [])
        if start.inside is not None and self._passes:
            for root in nodes_from(start.roots, stop_at=lambda _: True):
                own.incoming[root] += self._passes[-1].incoming[start.inside]
        self._passes.append(own)
        for node in nodes_from(start.roots):
            if leaf_of(node) is not None:
                own.leaves.append(node)
            elif node.next_functions:
                maker = self._flow.maker_of(number_of(node), start.inside is not None)
                own.handles.extend(self._watch.hook_node(node, after=partial(self._node_ran, own, node, maker)))

    def _node_ran(self, own: _Pass, node: Any, maker: TensorRecord | None, gradients: Sequence[Any], _: object) -> None:
        site = node.metadata.get(MADE_IN_BACKWARD, maker and maker.site)
        maker = None if MADE_IN_BACKWARD in node.metadata else maker
        parents = own.incoming.pop(node, []) + self._inner.pop(node, [])
        with unobserved():
            for gradient, (receiver, _) in zip(gradients, node.next_functions, strict=False):
                if gradient is not None and receiver is not None:
                    made = self._flow.add(TensorRecord(node.name(), site, parents))
                    self._probe(made, gradient, True, maker)
                    own.incoming[receiver].append(made)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if (own := end.start.attached.pop(self, None)) is None:
            return
        self._passes = [each for each in self._passes if each is not own]
        for handle in own.handles:
            handle.remove()
        arrived = []
        for node in own.leaves:
            leaf, parents = leaf_of(node), own.incoming[node]
            if leaf is not None and parents and end.start.accumulates and leaf.grad is not None:
                before = self._flow.of(leaf.grad)
                made = TensorRecord(None, None, [*parents, before] if before else parents, leaf.grad.numel())
                self._probe(made, leaf.grad, is_gradient=True)
                self._flow.place(self._flow.add(made), leaf.grad)
                arrived.append(made)
            elif not end.start.accumulates:
                arrived += parents
        self.gradients += arrived
        if end.start.inside is not None:
            self._inner[end.start.inside] = arrived
        else:
            self._inner.clear()

    def extremes(self, made: Sequence[TensorRecord]) -> list[Tensor]:
        return [extreme for each in made if self in each.attached for extreme in each.attached[self][:2]]

    def probed(self, made: Sequence[TensorRecord]) -> list[TensorRecord]:
        return [each for each in made if self in each.attached]

    def records_of(self, tensors: Sequence[object]) -> list[TensorRecord]:
        return [made for each in tensors if isinstance(each, Tensor) and (made := self._flow.of(each))]

    def _inputs_of(self, made: TensorRecord) -> list[Input]:
        if (probe := made.attached.get(self)) and probe.is_gradient:
            return self._inputs_of(probe.forward) if probe.forward else []
        inputs = []
        for parent, shape in zip(made.parents, made.shapes, strict=False):
            with unobserved():
                bounds = [number for (number,) in values.read(self.extremes([parent]))]
            inputs.append(
                Input(list(shape), parent.attached[self].low.dtype, *bounds) if bounds else Input(list(shape))
            )
        return inputs

    def trace(self, roots: Sequence[TensorRecord]) -> Origin | None:
        """This reads the device, so it is for after a symptom."""
        lineage = ancestry(roots)
        with unobserved():
            numbers = iter(values.read(self.extremes(lineage)))
        bad: dict[TensorRecord, tuple[int, Origin]] = {}
        for made in lineage:
            sources = [bad[each] for each in made.parents if each in bad]
            worst = min(sources, key=_blame) if sources else None
            if (probe := made.attached.get(self)) is None:
                if worst and made.is_float:
                    bad[made] = worst
            elif state := _state(next(numbers) + next(numbers)):
                bad[made] = state, _origin(made, state, probe, worst)
        found = [bad[each] for each in roots if each in bad]
        origin = min(found, key=_blame)[1] if found else None
        return origin and origin._replace(inputs=self._inputs_of(origin.made))


def _state(extremes: list[float]) -> int:
    if any(map(math.isnan, extremes)):
        return _NAN
    return _INF if any(map(math.isinf, extremes)) else _FINITE


def _blame(source: tuple[int, Origin]) -> tuple[bool, bool, int]:
    """The likeliest cause sorts first."""
    state, origin = source
    return state != _NAN, origin.is_constant, origin.made.order


def _origin(made: TensorRecord, state: int, probe: _Probe, worst: tuple[int, Origin] | None) -> Origin:
    own = Origin(made, state == _NAN, probe.is_gradient, probe.low.dtype)
    if worst is None:
        return own
    source_state, source = worst
    if state == _NAN and source_state == _INF:
        return own._replace(mask=source.made) if source.is_constant and made.op else source._replace(turned=made)
    return source
