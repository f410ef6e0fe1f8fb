"""What a worker runs on: which GPU and backend each rank gets, and how many workers fit."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

GIB = 1 << 30
HOST_MEMORY_PER_WORKER = {"cpu": 2 * GIB, "cuda": 5 * GIB}  # torch once, and two ranks forked from it
GPU_MEMORY_PER_WORKER = 3 * GIB  # two CUDA contexts, and the largest case at its reported size
WORKERS_PER_GPU = 4  # beyond this, processes mostly wait for their time slice
EXCLUSIVE_GPUS_PER_WORKER = 2  # one for each rank


@dataclass(frozen=True)
class Placement:
    backend: str  # empty without DDP
    devices: tuple[str, ...]  # one per process


@dataclass(frozen=True)
class Machine:
    packages: dict[str, str]
    python: str
    device: str
    device_name: str = ""
    free_gpu_memory: list[int] = field(default_factory=list)
    bfloat16: bool = True
    exclusive: bool = False  # a GPU takes one process at a time
    whole_gpus: int = 0  # those that NCCL can use

    @property
    def gpus(self) -> int:
        return len(self.free_gpu_memory)

    def place(self, ranks: int, slot: int = 0) -> Placement:
        """Worker `slot` starts on a GPU of its own. Indices count within CUDA_VISIBLE_DEVICES."""
        first = slot * EXCLUSIVE_GPUS_PER_WORKER if self.exclusive else slot
        devices = (f"cuda:{(first + rank) % self.gpus}" if self.gpus else "cpu" for rank in range(max(1, ranks)))
        backend = "nccl" if ranks <= self.whole_gpus else "gloo"
        return Placement(backend if ranks else "", tuple(devices))

    def room_for_workers(self) -> int:
        """The number for `-n auto`. Workers are spread evenly over the GPUs, so the fullest GPU sets the limit."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        limits = [cores, _host_memory() // HOST_MEMORY_PER_WORKER[self.device]]
        if self.exclusive:
            limits.append(self.gpus // EXCLUSIVE_GPUS_PER_WORKER)
        elif self.gpus:
            limits.append(self.gpus * min(WORKERS_PER_GPU, min(self.free_gpu_memory) // GPU_MEMORY_PER_WORKER))
        return max(1, min(limits))

    def __str__(self) -> str:
        mode = ", exclusive" if self.exclusive else ""
        device = f"cuda ({self.gpus} x {self.device_name}{mode})" if self.gpus else "cpu"
        backend = self.place(1).backend
        if backend != self.place(2).backend and not self.exclusive:
            backend += " (gloo when ranks share a GPU)"
        versions = ", ".join(f"{name} {version}" for name, version in self.packages.items())
        return f"{device}, {backend}, Python {self.python}, {versions}"


def _host_memory() -> int:
    """Free memory, or a container's limit if that is less."""
    import psutil  # another release's environment imports this file, and has none

    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
