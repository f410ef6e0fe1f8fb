"""What a worker can run on."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from repros.suite.execution.placement import place, worker_count


@dataclass(frozen=True)
class Machine:
    """The interpreter and the device that a worker found."""

    packages: dict[str, str]
    python: str
    device: str
    device_name: str = ""
    free_gpu_memory: list[int] = field(default_factory=list)
    bfloat16: bool = True
    exclusive: bool = False  # a GPU takes one process at a time
    mig: bool = False  # a GPU is a slice of a card

    @property
    def gpus(self) -> int:
        return len(self.free_gpu_memory)

    def room_for_workers(self) -> int:
        """The number for `-n auto`."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return worker_count(cores, _host_memory(), self.free_gpu_memory, self.exclusive)

    def __str__(self) -> str:
        mode = ", exclusive" if self.exclusive else ""
        device = f"cuda ({self.gpus} x {self.device_name}{mode})" if self.gpus else "cpu"
        backend = place(1, self.gpus, mig=self.mig).backend
        if self.gpus == 1 and not self.exclusive and not self.mig:
            backend = "nccl (gloo when ranks share a GPU)"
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
