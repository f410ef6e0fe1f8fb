"""What a script for several ranks runs around its case. `export` copies the parts that a trial needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from repros.suite.execution.devices import bound_to, gpu_count, whole_gpus


def device_of_rank(rank: int) -> torch.device:
    return torch.device(f"cuda:{rank % gpu_count()}" if gpu_count() else "cpu")


@contextlib.contextmanager
def in_process_group(rank: int, ranks: int, folder: str, device: torch.device, backend: str = "") -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = backend or ("nccl" if ranks <= whole_gpus() else "gloo")
    store = torch.distributed.FileStore(f"{folder}/store", ranks)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, **bound_to(device, backend))
    yield
    store.set(f"done{rank}", "yes")  # a barrier could meet a collective that another rank is stuck in
    store.wait([f"done{each}" for each in range(ranks)])
    torch.distributed.destroy_process_group()
