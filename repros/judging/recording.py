"""Run a training function, and keep its evidence."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from repros.compat import no_buffer_sync
from repros.harness.case import Training
from repros.harness.run import Run
from repros.harness.setups import Setup
from repros.judging.evidence import Evidence, Raised, Update
from repros.judging.measures import norm


def _portable(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    tensor = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1  # which has next to no operators
    return (tensor.float() if is_float8 else tensor).cpu()


def _contents(buffer: Tensor) -> Any:
    """Of a sparse one, only what it stores: a graph's adjacency may not fit when dense."""
    if buffer.layout != torch.strided:
        buffer = buffer.coalesce().values() if buffer.is_sparse else buffer.values()
    return _portable(buffer.dequantize() if buffer.is_quantized else buffer)


def _changes(before: Tensor, after: Tensor) -> Tensor:
    """Where two tensors differ. An infinity or a NaN that was there from the start is no change."""
    return (before != after) & ~(before.isnan() & after.isnan())


def _update(before: Tensor | None, after: Tensor) -> Update | None:
    if before is None or before.shape != after.shape:  # it was added or replaced on the way
        before = torch.zeros_like(after)
    if before.dtype == after.dtype and before.equal(after):
        return None
    wide = torch.promote_types(torch.promote_types(before.dtype, after.dtype), torch.float32)
    change, size = after.to(wide) - before.to(wide), norm(after)
    if not size < float("inf"):
        change, size = change.masked_fill(~_changes(before, after), 0), norm(after[after.isfinite()])
    resolution = torch.finfo(after.dtype).eps if after.is_floating_point() or after.is_complex() else 0
    return Update(change, resolution * size) if change.any() else None


def _became_non_finite(before: Tensor | None, after: Tensor) -> bool:
    if after.isfinite().all():
        return False
    if before is None or before.shape != after.shape:  # such as a mask that was built on first use
        return bool((~after.isfinite() & (after != -float("inf"))).any())
    return bool((~after.isfinite() & _changes(before, after)).any())


class _RecordedRun(Run):
    """Also remembers where the models began, and can widen everything to float64 or withhold gradients."""

    def __init__(
        self, setup: Setup, device: torch.device, shards: Sequence[int], buffers: bool, withheld: Sequence[str]
    ) -> None:
        super().__init__(setup, device, shards)
        self._keeps_buffers, self._withheld = buffers, withheld
        self._initial: dict[str, Tensor] = {}  # by the name in `self.models`, as the tensor may be replaced
        self._broadcasts: Counter[int] = Counter()
        self.optimizers: list[Optimizer] = []
        if setup.scaler and not self.scaler.is_enabled():
            raise RuntimeError(f"GradScaler turned itself off on {device}, so this setup would prove nothing")

    def prepare(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        index = len(self.models)
        prepared = super().prepare(model.double() if self.dtype == torch.float64 else model, **ddp_options)
        self._initial |= {name: _portable(p).clone() for name, p in model.named_parameters(str(index))}
        self._initial |= {name: _contents(buffer).clone() for name, buffer in model.named_buffers(str(index))}
        (syncs_buffers,) = no_buffer_sync()  # the option's name in this release
        if self._keeps_buffers and self.shard and self.setup.ranks and getattr(prepared, syncs_buffers):
            broadcasts = self._broadcasts
            prepared.register_forward_pre_hook(lambda *_: broadcasts.update([index]))
        return prepared

    def batches(self, *shape: int) -> Iterator[Tensor]:
        for batch in super().batches(*shape):
            yield batch.double() if self.dtype == torch.float64 else batch

    def backward(self, loss: Tensor, **options: Any) -> None:
        super().backward(loss, **options)
        self._withhold()

    def step(self, optimizer: Optimizer | None = None, clip: float | None = None) -> None:
        self._withhold()  # after a backward that went round `run`
        super().step(optimizer, clip)

    def _withhold(self) -> None:
        if self._withheld:
            for name, parameter in self.models.named_parameters():
                if self._shown(name) in self._withheld:
                    parameter.grad = None

    def _shown(self, name: str) -> str:
        """A model's position starts its names only where there are several."""
        return name.partition(".")[2] if len(self.models) == 1 else name

    def _states(self, parameters: dict[str, nn.Parameter]) -> dict[str, dict[str, Tensor]]:
        names = {id(parameter): self._shown(name) for name, parameter in parameters.items()}
        states: dict[str, dict[str, Tensor]] = {}
        for optimizer in self.optimizers:
            if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
                continue  # it lists every parameter, but an optimizer inside it has this rank's share of the state
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if id(parameter) in names:
                    state = states.setdefault(names[id(parameter)], {})
                    for key, value in optimizer.state.get(parameter, {}).items():
                        if isinstance(value, Tensor | int | float):
                            state[key] = _portable(torch.as_tensor(value))
        return states

    def evidence(self, warned: tuple[str, ...]) -> Evidence:
        shown, initial = self._shown, self._initial
        parameters = dict(self.models.named_parameters())
        moves = {name: _update(initial.get(name), _portable(parameter)) for name, parameter in parameters.items()}
        updates = {name: update for name, update in moves.items() if update}
        buffers = {name: _contents(buffer) for name, buffer in self.models.named_buffers()}
        compared = buffers if self._keeps_buffers else {}
        moved = {id(parameters[name]) for name in updates}
        trainable = [(model, {id(p) for p in model.parameters() if p.requires_grad}) for model in self.models]
        return Evidence(
            gradients={shown(name): _portable(p.grad) for name, p in parameters.items() if p.requires_grad},
            updates={shown(name): update for name, update in updates.items()},
            states=self._states(parameters),
            unmoved=tuple(type(model).__name__ for model, own in trainable if own and not own & moved),
            buffers={shown(name): buffer for name, buffer in compared.items()},
            changed_buffers=frozenset(shown(name) for name, now in compared.items() if _update(initial.get(name), now)),
            borrowed_buffers=frozenset(
                shown(name) for name in compared if self._broadcasts[int(name.partition(".")[0])] > 1
            ),
            non_finite_buffers=tuple(
                shown(name) for name, now in buffers.items() if _became_non_finite(initial.get(name), now)
            ),
            notes={key: _portable(value) for key, value in self.notes.items()},
            warnings=warned,
        )


def _noticing_optimizers(found: list[Optimizer]) -> Any:
    """A case may step through a library, such as timm's NativeScaler, and never show `run` its optimizer."""
    initialise = Optimizer.__init__

    @functools.wraps(initialise)
    def noticed(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        found.append(optimizer)

    return mock.patch.object(Optimizer, "__init__", noticed)


def record(
    train: Training,
    setup: Setup,
    device: torch.device,
    shards: Sequence[int],
    *,
    buffers: bool = False,
    withheld: Sequence[str] = (),
) -> Evidence:
    """`buffers` keeps those too. The parameters in `withheld` lose their gradients before the step."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run = _RecordedRun(setup, device, shards, buffers, withheld)
            with _noticing_optimizers(run.optimizers):
                train(run)
        except (Exception, SystemExit) as error:
            return Evidence(Raised.of(error))
    return run.evidence(tuple(str(warning.message) for warning in caught))
