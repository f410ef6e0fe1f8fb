"""The handle that a case trains through. `repros export` copies from this file, so it stays small."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from repros.compat import grad_scaler
from repros.harness.setups import Setup

LOSS_SCALE = 256.0  # GradScaler's default overflows on a first step, which it then skips


class Run:
    """One process's part in a training step.

    A rank trains on its own shard of the data. A reference has no DDP and takes every shard in turn.
    """

    def __init__(self, setup: Setup, device: torch.device, shards: Sequence[int]) -> None:
        torch.manual_seed(0)
        self.setup, self.device, self.shards, self.shard = setup, device, shards, shards[0]
        self.dtype: torch.dtype = getattr(torch, setup.dtype)
        self.models = nn.ModuleList()
        self.notes: dict[tuple[str, int], Any] = {}
        if self.setup.scaler:
            self.scaler = grad_scaler(device, LOSS_SCALE)

    def prepare(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        """Move `model` to the device, have its gradients judged, and wrap it in DDP if the setup says so."""
        self.models.append(model.to(self.device))
        if self.setup.ranks:
            return DistributedDataParallel(model, **ddp_options)
        return model

    def batches(self, *shape: int) -> Iterator[Tensor]:
        """One random batch for each shard. Shards differ in scale too, so their statistics differ."""
        for shard in self.shards:
            self.shard = shard
            generator = torch.Generator().manual_seed(1 + shard)
            batch = torch.randn(shape, generator=generator) * (1 + shard)
            yield batch.to(self.device)

    def autocast(self, **options: Any) -> contextlib.AbstractContextManager[Any]:
        if self.setup.dtype in ("float16", "bfloat16"):
            return torch.autocast(self.device.type, self.dtype, **options)
        return contextlib.nullcontext()

    def checkpoint(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.setup.checkpoint != "none":
            return checkpoint(function, *args, use_reentrant=self.setup.checkpoint == "reentrant")
        return function(*args)

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self.setup.scaler:
            loss = self.scaler.scale(loss)
        loss.backward(**options)

    def step(self, optimizer: torch.optim.Optimizer | None = None, clip: float | None = None) -> None:
        """Step `optimizer`, by default SGD over every prepared model, and leave the gradients unscaled."""
        optimizer = optimizer or torch.optim.SGD(self.models.parameters(), lr=0.1)
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if self.setup.scaler:
            self.scaler.unscale_(optimizer)
        for parameter in parameters:
            parameter.grad /= len(self.shards)  # a reference averages as DDP would
        if clip:
            nn.utils.clip_grad_norm_(parameters, clip)
        if self.setup.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
            return
        optimizer.step()

    def note(self, **values: Any) -> None:
        """Keep values of the current batch, to be compared with the reference's or with a signature."""
        self.notes.update({(name, self.shard): value for name, value in values.items()})
