"""What an exported script runs round its case. `export` copies the parts that a trial needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from repros.harness.run import Run
from repros.harness.setups import AS_REFERENCE
from repros.judging.compare import wrong_values
from repros.judging.measures import floor_among, portable, size


def gpu_total() -> int:
    return int(torch._C._cuda_getDeviceCount()) if torch.cuda.is_available() else 0  # NVML counts too many under MIG


def device_of_rank(rank: int) -> torch.device:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    return torch.device(f"cuda:{rank % gpu_total()}" if gpu_total() else "cpu")


def require_gpu() -> None:
    if not gpu_total():
        raise SystemExit("This script needs CUDA, and torch finds no GPU.")


@contextlib.contextmanager
def in_process_group(rank: int, ranks: int, folder: str, device: torch.device, backend: str = "") -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = backend or ("nccl" if gpu_total() >= ranks else "gloo")
    torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    yield
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


class CheckedRun(Run):
    """Keeps the gradients and notes of each step, to compare with a reference's."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.kept: list[dict[str, dict[Any, Any]]] = []

    def steps(self, count: int) -> Iterator[int]:
        for number in super().steps(count):
            yield number
            self.keep()

    def finish(self) -> None:
        if not self.kept:
            self.keep()

    def keep(self) -> None:
        parameters = self.models.named_parameters()
        gradients = {f"the gradient of {n}": portable(p.grad).clone() for n, p in parameters if p.grad is not None}
        self.kept.append({"gradients": gradients, "notes": dict(self.notes)})

    def problems(self, number: int, right: Any, tolerance: float) -> Iterator[str]:
        seen, wanted = self.kept[number], right.kept[number]
        floor = floor_among(wanted["gradients"].values())
        yield from wrong_values(seen["gradients"], wanted["gradients"], tolerance, floor)
        notes = [
            {name: v for (name, shard), v in each["notes"].items() if shard == self.shard} for each in (seen, wanted)
        ]
        yield from wrong_values(notes[0], notes[1], tolerance)

    def reference(self, train: Callable[[Run], None], shards: Sequence[int]) -> Any:
        """The same mathematics in one process, with no DDP, sharding, checkpoint or compiler."""
        right = type(self)(type(self.setup)(**vars(self.setup) | AS_REFERENCE), self.device, shards)
        train(right)
        right.finish()
        return right

    def check(self, train: Callable[[Run], None], tolerance: float) -> None:
        right = self.reference(train, range(self.setup.ranks or 1))
        assert len(self.kept) == len(right.kept), f"it took {len(self.kept)} steps, not {len(right.kept)}"
        for number in range(len(self.kept)):
            problem = next(self.problems(number, right, tolerance), None)
            assert problem is None, f"in step {number}, {problem}"


class WholeStepRun(CheckedRun):
    """Also keeps the updates, the optimizer's state and the buffers, since a fault may lie past the gradients."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.weights: dict[str, Any] = {}
        self.states: dict[Any, dict[str, Any]] = {}

    def prepare(self, model: nn.Module, **options: Any) -> nn.Module:
        prepared = super().prepare(model, **options)
        self.weights = {name: portable(p).clone() for name, p in self.models.named_parameters()} | self.weights
        return prepared

    def step(self, optimizer: Any = None, clip: float | None = None) -> None:
        super().step(optimizer, clip)
        self.states.update(optimizer.state if optimizer else {})

    def keep(self) -> None:
        super().keep()
        moves: dict[str, Any] = {}
        for name, p in self.models.named_parameters():
            before, self.weights[name] = self.weights.get(name), portable(p).clone()
            if before is not None and before.shape == p.shape:
                state = {k: v for k, v in self.states.get(p, {}).items() if getattr(v, "shape", None) == p.shape}
                moves[name] = {"update": self.weights[name] - before} | {
                    k: portable(v).clone() for k, v in state.items()
                }
        buffers = {f"the buffer {name}": portable(each).clone() for name, each in self.models.named_buffers()}
        self.kept[-1] |= {"moves": moves, "buffers": buffers}

    def problems(self, number: int, right: Any, tolerance: float) -> Iterator[str]:
        yield from super().problems(number, right, tolerance)
        seen, wanted = self.kept[number], right.kept[number]
        for name, moves in wanted["moves"].items():
            ours, theirs = (each["gradients"].get(f"the gradient of {name}") for each in (seen, wanted))
            if ours is not None and theirs is not None and name in seen["moves"] and moves["update"].any():
                sure = torch.isclose(ours.to(theirs), theirs, tolerance, 0)  # Adam makes a full step of mere rounding
                rounding = torch.finfo(self.weights[name].dtype).eps * size(self.weights[name]) / tolerance
                for key in filter(seen["moves"][name].__contains__, moves):
                    values = [{f"the {key} of {name}": each[key][sure]} for each in (seen["moves"][name], moves)]
                    yield from wrong_values(values[0], values[1], tolerance, rounding if key == "update" else 0)

    def check_buffers(self, train: Callable[[Run], None], tolerance: float) -> None:
        """A rank's statistics are of its own shard, or under SyncBatchNorm of all."""
        references = [self.reference(train, shards).kept for shards in ([0], range(self.setup.ranks or 1))]
        for number in range(len(self.kept) if self.setup.ranks < 2 else 1):  # later, the other shards move the weights
            seen = self.kept[number]["buffers"]
            problems = [next(wrong_values(seen, kept[number]["buffers"], tolerance), None) for kept in references]
            assert None in problems, f"in step {number}, {problems[0]}"
