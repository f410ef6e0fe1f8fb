"""What differs between torch releases, for case files."""

from __future__ import annotations

import inspect

import torch
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel

from repros.base.versions import within


def torch_since(version: str) -> bool:
    return within(torch.__version__, since=version)


def no_buffer_sync() -> dict[str, bool]:
    """The DDP argument that stops the broadcast before each forward."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
