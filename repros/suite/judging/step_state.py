"""Copies of a training's state as each step ends, and the steps between them.

The copies stay on the device until the training is over. Waiting for it could hide a race, and gathering a shard would
add a collective of ours to the case's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from repros.suite.judging.measures import portable, same
from repros.suite.judging.records import Step, Update


@dataclass(frozen=True)
class StepState:
    """Each name starts with its model's position."""

    parameters: dict[str, Tensor]
    gradients: dict[str, Tensor | None]  # of the trainable parameters
    states: dict[str, dict[str, Tensor]]
    buffers: dict[str, Tensor]
    broadcast_buffers: frozenset[str]
    notes: dict[tuple[str, int], Any]
    trainable: list[tuple[str, set[str]]]  # each model's class, and its trainable parameters


def stored(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """A sparse tensor gives only its stored values, since a graph's adjacency may not fit when dense."""
    values = {}
    for name, tensor in named:
        if nn.parameter.is_lazy(tensor):
            continue
        if tensor.layout != torch.strided:
            tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
        values[name] = (tensor.dequantize() if tensor.is_quantized else tensor).detach()
    return values


def _on_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor, through nested dictionaries."""
    if type(value) is dict:
        return {key: _on_tensors(function, each) for key, each in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def copied(value: Any) -> Any:
    return _on_tensors(lambda tensor: tensor.detach().clone(), value)


def numbers(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: torch.as_tensor(value) for key, value in state.items() if isinstance(value, Tensor | int | float)}


def _updates(start: Mapping[str, Tensor], end: Mapping[str, Tensor]) -> Iterator[tuple[str, Update]]:
    for name, after in end.items():
        if name not in start or start[name].shape != after.shape:
            # It was added or replaced on the way, as is a mask that is built on first use.
            yield name, Update(torch.where(after == -math.inf, after, torch.zeros_like(after)), after)
        elif not same(start[name], after):
            yield name, Update(start[name], after)


def steps_between(
    initial: dict[str, Tensor], ends: Iterable[StepState], shown: Callable[[str], str], keeps_buffers: bool
) -> Iterator[Step]:
    """`initial` has the first parameters and buffers. `shown` gives a name as messages show it."""
    start = initial = _on_tensors(portable, initial)
    for end in (StepState(**_on_tensors(portable, vars(each))) for each in ends):
        updates, buffer_updates = dict(_updates(start, end.parameters)), dict(_updates(start, end.buffers))
        yield Step(
            gradients={shown(name): gradient for name, gradient in end.gradients.items()},
            updates={shown(name): update for name, update in updates.items()},
            states={shown(name): state for name, state in end.states.items()},
            unmoved=tuple(model for model, own in end.trainable if own and own.isdisjoint(updates)),
            buffers={shown(name): buffer for name, buffer in end.buffers.items() if keeps_buffers},
            changed_buffers=frozenset(map(shown, buffer_updates)),
            broadcast_buffers=frozenset(map(shown, end.broadcast_buffers)),
            non_finite_buffers=tuple(shown(name) for name, update in buffer_updates.items() if not update.is_finite),
            notes=end.notes,
        )
        start = initial | end.parameters | end.buffers
