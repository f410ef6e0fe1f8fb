"""Which GPU and backend each rank gets, and how many workers a machine can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

GIB = 1 << 30
HOST_MEMORY_PER_WORKER = {"cpu": 2 * GIB, "cuda": 5 * GIB}  # torch once, and two ranks forked from it
GPU_MEMORY_PER_WORKER = 3 * GIB  # two CUDA contexts, and the largest case at its reported size
WORKERS_PER_GPU = 4  # beyond this, processes mostly wait for their time slice
EXCLUSIVE_GPUS_PER_WORKER = 2  # one for each rank


@dataclass(frozen=True)
class Placement:
    backend: str | None  # None without DDP
    devices: tuple[str, ...]  # one per process


def place(ranks: int, gpus: int, slot: int = 0, exclusive: bool = False, mig: bool = False) -> Placement:
    """Worker `slot` starts on a GPU of its own. Indices count within CUDA_VISIBLE_DEVICES."""
    first = slot * EXCLUSIVE_GPUS_PER_WORKER if exclusive else slot
    devices = tuple(f"cuda:{(first + rank) % gpus}" if gpus else "cpu" for rank in range(max(1, ranks)))
    if not ranks:
        return Placement(None, devices)
    return Placement("nccl" if ranks <= gpus and not mig else "gloo", devices)  # NCCL needs a whole GPU for each


def worker_count(cores: int, host_memory: int, free_gpu_memory: Sequence[int], exclusive: bool = False) -> int:
    """Workers are spread evenly over the GPUs, so the fullest GPU sets the limit."""
    limits = [cores, host_memory // HOST_MEMORY_PER_WORKER["cuda" if free_gpu_memory else "cpu"]]
    if exclusive:
        limits.append(len(free_gpu_memory) // EXCLUSIVE_GPUS_PER_WORKER)
    elif free_gpu_memory:
        per_gpu = min(WORKERS_PER_GPU, min(free_gpu_memory) // GPU_MEMORY_PER_WORKER)
        limits.append(per_gpu * len(free_gpu_memory))
    return max(1, min(limits))
