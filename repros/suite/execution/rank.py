"""A rank's own side: take its device, join its group, and between trials become as it was."""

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

from repros import compat
from repros.base.files import MIB
from repros.suite.execution.placement import Placement
from repros.suite.snapshot import Snapshot

# What trials may leave behind in all. CUDA's libraries load their kernels on first use, and keep workspaces.
HOST_MEMORY_LIMIT = {"cpu": 512 * MIB, "cuda": 2048 * MIB}
GPU_MEMORY_LIMIT = 512 * MIB


@dataclass(frozen=True)
class Seat:
    """One rank's place in a trial."""

    rank: int
    placement: Placement
    store: Path  # the file through which the group meets, so that there is no port to share

    @property
    def device(self) -> torch.device:
        return torch.device(self.placement.devices[self.rank])

    def join(self) -> None:
        """Join the group, unless this rank is in it still."""
        backend, size = self.placement.backend, len(self.placement.devices)
        if backend and _process.group is None:
            store = dist.FileStore(str(self.store), size)
            bound = compat.bound_to(self.device, backend)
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
        with contextlib.suppress(Exception):  # the trial meets the same error, and reports it
            importlib.import_module(module)
    return len(sys.modules) > known


def _resident_memory() -> int:
    """Bytes, less those of mapped files such as torch's libraries."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")


def work(task: Callable[[Seat], object], seat: Seat, modules: Sequence[str], keep: bool) -> object:
    compat.make_exact()
    if seat.device.type == "cuda":
        torch.cuda.set_device(seat.device)
    if keep:
        preload(modules)  # ahead of the snapshot: what an import sets up has to stay
        if _process.snapshot is None or _process.snapshot.is_outdated:
            _process.snapshot = Snapshot(seat.device)
        _process.resident_before = _resident_memory()
    return task(seat)


def _group_is_sound(seat: Seat) -> bool:
    if _process.group is None:
        return not dist.is_initialized()
    if dist.group.WORLD is not _process.group or compat.process_group_count() != 1:
        return False
    # If a collective was left waiting, this one hangs or meets it, and the ranks are replaced.
    count = torch.ones(1, device=seat.device)
    dist.all_reduce(count)
    return count.item() == len(seat.placement.devices)


def tidy(seat: Seat) -> list[str]:
    """Undo the last trial, and name what makes this process unfit for another."""
    assert _process.snapshot is not None
    spoiled = _process.snapshot.restore()
    _process.former_group = None
    gc.collect()
    gc.freeze()  # what is left is here to stay, and need not be searched again
    if seat.device.type == "cuda":
        torch.cuda.synchronize()  # raises after an error that has ruined the context
        if torch.cuda.memory_reserved() > GPU_MEMORY_LIMIT:
            torch.cuda.empty_cache()  # other jobs share the card
        if torch.cuda.memory_allocated() > GPU_MEMORY_LIMIT:
            spoiled.append("GPU memory")
    _process.growth += _resident_memory() - _process.resident_before
    if _process.growth > HOST_MEMORY_LIMIT[seat.device.type]:
        spoiled.append("host memory")
    if not _group_is_sound(seat):
        spoiled.append("the process group")
    return spoiled


def leave_group() -> None:
    group, _process.group = _process.group, None
    if dist.is_initialized():
        # Freeing a gloo group waits for its threads with the GIL held, which one of them may still need to let go
        # of the last collective's tensor. So this one is freed a trial later.
        _process.former_group = group if dist.get_backend() == "gloo" else None
        dist.destroy_process_group()
