"""What runs inside a rank: take its device, join its group, and reset the process between trials."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from repros.base.files import MIB
from repros.suite.execution.devices import bound_to
from repros.suite.execution.machine import Placement
from repros.suite.execution.snapshot import Snapshot

# What trials may leave behind in all. CUDA's libraries load their kernels on first use, and keep workspaces.
HOST_MEMORY_LIMIT = {"cpu": 512 * MIB, "cuda": 2048 * MIB}
GPU_MEMORY_LIMIT = 512 * MIB


@dataclass(frozen=True)
class RankSpec:
    """Which rank this is, and how to reach its device and its peers."""

    rank: int
    placement: Placement
    store: Path  # for a FileStore, so that parallel runs share no port

    @property
    def device(self) -> torch.device:
        return torch.device(self.placement.devices[self.rank])

    def join(self) -> None:
        """Join the group, unless this rank is still in it."""
        backend, size = self.placement.backend, len(self.placement.devices)
        if backend and _process.group is None:
            store = dist.FileStore(str(self.store), size)
            bound = bound_to(self.device, backend)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=size, **bound)
            _process.group = dist.group.WORLD


@dataclass
class _Process:
    group: object = None
    former_group: object = None
    snapshot: Snapshot | None = None
    resident_before: int = 0
    growth: int = 0


_process = _Process()


def preload(modules: Iterable[str]) -> bool:
    """Import `modules`, and say whether any was new."""
    known = len(sys.modules)
    for module in modules:
        with contextlib.suppress(Exception):  # the trial hits the same error, and reports it
            importlib.import_module(module)
    return len(sys.modules) > known


def _resident_memory() -> int:
    """In bytes, without those of mapped files such as torch's libraries."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")


def run_task(task: Callable[[RankSpec], object], spec: RankSpec, modules: Sequence[str], keep: bool) -> object:
    # With no TF32 and a repeatable cuDNN, tolerances can stay tight on a GPU.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if spec.device.type == "cuda":
        torch.cuda.set_device(spec.device)
    if keep:
        preload(modules)  # ahead of the snapshot: what an import sets up has to stay
        if _process.snapshot is None or _process.snapshot.is_outdated:
            _process.snapshot = Snapshot(spec.device)
        _process.resident_before = _resident_memory()
    return task(spec)


def _group_is_usable(spec: RankSpec) -> bool:
    if _process.group is None:
        return not dist.is_initialized()
    # The public count is of every group that ever existed, and older releases lack it.
    if dist.group.WORLD is not _process.group or len(dist.distributed_c10d._pg_map) != 1:
        return False
    # If a collective was left waiting, this one hangs or meets it, and the ranks are replaced.
    count = torch.ones(1, device=spec.device)
    dist.all_reduce(count)
    return count.item() == len(spec.placement.devices)


def reset(spec: RankSpec) -> list[str]:
    """Undo the last trial. Returns the reasons, if any, why this process cannot run another."""
    assert _process.snapshot is not None
    problems = _process.snapshot.restore()
    _process.former_group = None
    gc.collect()
    gc.freeze()  # what survives is permanent, so later collections can skip it
    if spec.device.type == "cuda":
        torch.cuda.synchronize()  # raises after an error that has ruined the context
        if torch.cuda.memory_reserved() > GPU_MEMORY_LIMIT:
            torch.cuda.empty_cache()  # other jobs share the GPU
        if torch.cuda.memory_allocated() > GPU_MEMORY_LIMIT:
            problems.append("GPU memory")
    _process.growth += _resident_memory() - _process.resident_before
    if _process.growth > HOST_MEMORY_LIMIT[spec.device.type]:
        problems.append("host memory")
    if not _group_is_usable(spec):
        problems.append("the process group")
    return problems


def leave_group() -> None:
    group, _process.group = _process.group, None
    if dist.is_initialized():
        # Freeing a gloo group waits for its threads with the GIL held, which one of them may still need to let go
        # of the last collective's tensor. So this one is freed a trial later.
        _process.former_group = group if dist.get_backend() == "gloo" else None
        dist.destroy_process_group()
