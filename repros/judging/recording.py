"""Run a training function, and keep its evidence."""

from __future__ import annotations

import functools
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from repros.compat import no_buffer_sync
from repros.harness.case import Training
from repros.harness.run import Run
from repros.harness.setups import Setup
from repros.judging.evidence import Evidence, Raised, Update
from repros.judging.measures import portable, same
from repros.judging.optimizers import History, Optimizers


@dataclass(frozen=True)
class Recording:
    """How to record. Only a reference has the last two."""

    history: History
    buffers: bool = False  # keep them, to be compared
    follow_within: float | None = None  # step on the gradients in `history` that are this close
    withheld: Sequence[str] = ()  # parameters that lose their gradients before the step


def _stored(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Of a sparse tensor only what it stores, since a graph's adjacency may not fit when dense."""
    for name, tensor in named:
        if nn.parameter.is_lazy(tensor):
            continue
        if tensor.layout != torch.strided:
            tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
        yield name, (tensor.dequantize() if tensor.is_quantized else tensor).detach()


def _update(before: Tensor | None, now: Tensor) -> Update | None:
    after = portable(now)
    if before is None or before.shape != after.shape:
        # It was added or replaced on the way, as is a mask that is built on first use.
        return Update(torch.where(after == -math.inf, after, torch.zeros_like(after)), after)
    before = portable(before)
    return None if same(before, after) else Update(before, after)


class _RecordedRun(Run):
    """Also remembers where the models began, and can widen everything to float64."""

    def __init__(self, setup: Setup, device: torch.device, shards: Sequence[int], how: Recording) -> None:
        super().__init__(setup, device, shards)
        self._how = how
        self._initial: dict[str, Tensor] = {}  # by the name in `self.models`, as the tensor may be replaced
        self._started = 0  # how many of the models a backward has found prepared
        self._broadcasts: Counter[int] = Counter()
        self.optimizers = Optimizers(self.models, how.history, how.follow_within)
        if setup.scaler and not self.scaler.is_enabled():
            raise RuntimeError(f"GradScaler turned itself off on {device}, so this setup would prove nothing")

    def _remember(self, named: Iterable[tuple[str, Tensor]]) -> None:
        self._initial |= {name: tensor.clone() for name, tensor in _stored(named)}  # on the device: no wait for it

    def prepare(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        index = len(self.models)
        prepared = super().prepare(model.double() if self.dtype == torch.float64 else model, **ddp_options)
        self._remember([*model.named_parameters(str(index)), *model.named_buffers(str(index))])
        (syncs_buffers,) = no_buffer_sync()  # the option's name in this release
        if self._how.buffers and self.shard and self.setup.ranks and getattr(prepared, syncs_buffers):
            broadcasts = self._broadcasts
            prepared.register_forward_pre_hook(lambda *_: broadcasts.update([index]))
        return prepared

    def starting_at_backward(self) -> Any:
        """An update counts from the first backward. Weights loaded after `prepare` would otherwise dwarf it."""
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def starting(*args: Any, **kwargs: Any) -> None:
            for index in range(self._started, len(self.models)):
                self._remember(self.models[index].named_parameters(str(index)))
            self._started = len(self.models)
            backward(*args, **kwargs)

        return mock.patch.object(torch.autograd, "backward", starting)

    def batches(self, *shape: int) -> Iterator[Tensor]:
        for batch in super().batches(*shape):
            yield batch.double() if self.dtype == torch.float64 else batch

    def backward(self, loss: Tensor, **options: Any) -> None:
        super().backward(loss, **options)
        self._withhold()

    def step(self, optimizer: torch.optim.Optimizer | None = None, clip: float | None = None) -> None:
        self._withhold()  # after a backward that went round `run`
        super().step(optimizer, clip)

    def _withhold(self) -> None:
        if self._how.withheld:
            for name, parameter in self.models.named_parameters():
                if self._shown(name) in self._how.withheld:
                    parameter.grad = None

    def _shown(self, name: str) -> str:
        """A model's position starts its names only where there are several."""
        return name.partition(".")[2] if len(self.models) == 1 else name

    def _updates(self, named: Iterable[tuple[str, Tensor]]) -> dict[str, Update]:
        moves = {name: _update(self._initial.get(name), tensor) for name, tensor in _stored(named)}
        return {self._shown(name): update for name, update in moves.items() if update}

    def evidence(self, warned: tuple[str, ...]) -> Evidence:
        parameters = {self._shown(name): parameter for name, parameter in self.models.named_parameters()}
        updates = self._updates(self.models.named_parameters())
        moved = {id(parameters[name]) for name in updates}
        trainable = [(model, {id(p) for p in model.parameters() if p.requires_grad}) for model in self.models]
        buffers = dict(_stored(self.models.named_buffers())) if self._how.buffers else {}
        borrowed = (name for name in buffers if self._broadcasts[int(name.partition(".")[0])] > 1)
        buffer_updates = self._updates(self.models.named_buffers())
        return Evidence(
            gradients={name: _plain(p.grad) for name, p in parameters.items() if p.requires_grad},
            updates=updates,
            states={self._shown(name): _numbers(state) for name, state in self.optimizers.states().items()},
            unmoved=tuple(type(model).__name__ for model, own in trainable if own and not own & moved),
            buffers={self._shown(name): portable(buffer) for name, buffer in buffers.items()},
            changed_buffers=frozenset(buffer_updates),
            borrowed_buffers=frozenset(map(self._shown, borrowed)),
            non_finite_buffers=tuple(name for name, update in buffer_updates.items() if not update.is_finite),
            notes={key: _plain(value) for key, value in self.notes.items()},
            warnings=warned,
        )


def _plain(value: Any) -> Any:
    return portable(value) if isinstance(value, Tensor) else value


def _numbers(state: dict[str, Any]) -> dict[str, Tensor]:
    return {key: portable(torch.as_tensor(v)) for key, v in state.items() if isinstance(v, Tensor | int | float)}


def record(train: Training, setup: Setup, device: torch.device, shards: Sequence[int], how: Recording) -> Evidence:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run = _RecordedRun(setup, device, shards, how)
            with run.optimizers.noticing(), run.starting_at_backward():
                train(run)
        except (Exception, SystemExit) as error:
            return Evidence(Raised.of(error))
    return run.evidence(tuple(str(warning.message) for warning in caught))
