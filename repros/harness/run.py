"""`Run`, through which a case trains. `repros export` writes its calls out, in `suite/export/inlining.py`."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from repros.harness.setups import LOSS_SCALE, Setup

__all__ = ["LOSS_SCALE", "Run"]


def grad_scaler(device: torch.device) -> Any:
    if hasattr(getattr(torch, "amp", None), "GradScaler"):
        return torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE)
    return torch.cuda.amp.GradScaler(init_scale=LOSS_SCALE)


class Run:
    """One process's training. A rank takes its own shard of the data, and a reference every shard in turn."""

    def __init__(self, setup: Setup, device: torch.device, shards: Sequence[int]) -> None:
        torch.manual_seed(0)
        self.setup, self.device, self.shards, self.shard = setup, device, shards, shards[0]
        self.dtype: torch.dtype = getattr(torch, setup.dtype)
        self.models = nn.ModuleList()
        self.notes: dict[tuple[str, int], Any] = {}
        self.steps_done = 0
        if self.setup.scaler:
            self.scaler = grad_scaler(device)

    def prepare(self, model: Any, *, units: Any = (), **ddp_options: Any) -> nn.Module:
        """Move `model` to the device, have its steps judged, and wrap it as the setup says.

        FSDP2 shards each of `units` separately, such as the blocks, and then the rest.
        """
        self.models.append(model.to(self.device))
        if self.setup.fsdp:
            from torch.distributed.device_mesh import DeviceMesh
            from torch.distributed.fsdp import fully_shard

            mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, self.device.type)  # type: ignore[arg-type]
            for unit in (*units, model):
                fully_shard(unit, mesh=mesh)
        if self.setup.ranks and not self.setup.fsdp:
            model = DistributedDataParallel(model, **ddp_options)
        if self.setup.compile != "none":
            model = torch.compile(model, backend=self.setup.compile)
        return model  # type: ignore[no-any-return]

    def steps(self, count: int, clear: bool = True) -> Iterator[int]:
        """The numbers of the next `count` steps. Each has new data, is judged, and with `clear` has no gradients."""
        for _ in range(count):
            if clear:
                self.models.zero_grad(set_to_none=True)
            yield self.steps_done
            self.steps_done += 1

    def _batch(self, shape: Sequence[int], shard: int, part: int = 0) -> Tensor:
        self.shard = shard
        generator = torch.Generator().manual_seed(1 + shard + 1_000 * self.steps_done + 1_000_003 * part)
        return (torch.randn(shape, generator=generator) * (1 + shard)).to(self.device)

    def batches(self, *shape: int) -> Iterator[Tensor]:
        """This step's random batch for each shard. Shards differ in scale too, so their statistics differ."""
        for shard in self.shards:
            yield self._batch(shape, shard)

    def micro_batches(self, model: Any, count: int, *shape: int) -> Iterator[Tensor]:
        """As `batches`, but `count` for each shard. `model` reduces its gradients only after the last."""
        for shard in self.shards:
            for part in range(count):
                is_last = part == count - 1
                if self.setup.fsdp:
                    model.set_requires_gradient_sync(is_last)
                with contextlib.nullcontext() if is_last or not hasattr(model, "no_sync") else model.no_sync():
                    yield self._batch(shape, shard, part)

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
        else:
            optimizer.step()

    def _stateful(self, others: Sequence[Any]) -> list[Any]:
        return [self.models, *others, self.scaler] if self.setup.scaler else [self.models, *others]

    def save(self, *others: Any) -> bytes:
        """The models, the scaler, the random state, and `others` with a `state_dict`, such as optimizers."""
        seeds = torch.get_rng_state(), torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        return pickle.dumps(([each.state_dict() for each in self._stateful(others)], seeds))

    def restart(self) -> None:
        """Forget the models and the scaler, as a new job would. Prepare new ones in the same order, then `load`."""
        del self.models[:]
        if self.setup.scaler:
            self.scaler = grad_scaler(self.device)

    def load(self, saved: bytes, *others: Any) -> None:
        states, (host_seed, device_seed) = pickle.loads(saved)
        for each, state in zip(self._stateful(others), states, strict=True):
            each.load_state_dict(state)
        torch.set_rng_state(host_seed)
        if device_seed is not None:
            torch.cuda.set_rng_state(device_seed, self.device)

    def note(self, **values: Any) -> None:
        """Keep values of the current batch, to be compared with the reference's or with a signature."""
        self.notes.update({(name, self.shard): value for name, value in values.items()})
