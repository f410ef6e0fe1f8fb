"""Copies of a training's state as each step ends, and the step between two of them.

The copies stay on the device until the training is over. Waiting for it could hide a race, and gathering a shard would
add a collective of ours to the case's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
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
    borrowed_buffers: frozenset[str]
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


def copied(value: Any) -> Any:
    """A copy with each tensor cloned, through nested dictionaries."""
    if type(value) is dict:
        return {key: copied(each) for key, each in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else value


def numbers(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: torch.as_tensor(value) for key, value in state.items() if isinstance(value, Tensor | int | float)}


def _plain(value: Any) -> Any:
    return portable(value) if isinstance(value, Tensor) else value


def _update(before: Tensor | None, now: Tensor) -> Update | None:
    after = portable(now)
    if before is None or before.shape != after.shape:
        # It was added or replaced on the way, as is a mask that is built on first use.
        return Update(torch.where(after == -math.inf, after, torch.zeros_like(after)), after)
    before = portable(before)
    return None if same(before, after) else Update(before, after)


def step_to(end: StepState, start: Mapping[str, Tensor], shown: Callable[[str], str], keeps_buffers: bool) -> Step:
    """`start` has the parameters and buffers as the step found them. `shown` turns a name into a message's."""

    def moves(tensors: Mapping[str, Tensor]) -> dict[str, Update]:
        return {name: update for name, now in tensors.items() if (update := _update(start.get(name), now))}

    updates, buffer_updates = moves(end.parameters), moves(end.buffers)
    return Step(
        gradients={shown(name): _plain(gradient) for name, gradient in end.gradients.items()},
        updates={shown(name): update for name, update in updates.items()},
        states={shown(name): {key: portable(v) for key, v in state.items()} for name, state in end.states.items()},
        unmoved=tuple(model for model, own in end.trainable if own and own.isdisjoint(updates)),
        buffers={shown(name): portable(buffer) for name, buffer in end.buffers.items() if keeps_buffers},
        changed_buffers=frozenset(map(shown, buffer_updates)),
        borrowed_buffers=frozenset(map(shown, end.borrowed_buffers)),
        non_finite_buffers=tuple(shown(name) for name, update in buffer_updates.items() if not update.is_finite),
        notes={key: _plain(value) for key, value in end.notes.items()},
    )
