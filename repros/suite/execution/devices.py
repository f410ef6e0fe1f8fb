"""Count, choose and set up GPUs. This starts CUDA, so a worker calls it only in a fork.

Exported scripts get a copy of the functions that they use.
"""

from __future__ import annotations

import os
import platform
from typing import Any

import torch

from repros.base.cuda_driver import visible_gpus
from repros.base.errors import NoAnswer
from repros.base.messages import machine_trouble
from repros.base.versions import OLDEST_TORCH, installed, within
from repros.suite.execution.machine import Machine

LIBRARIES = ("torchvision", "timm", "diffusers", "transformers", "triton")


def gpu_count() -> int:
    return int(torch._C._cuda_getDeviceCount()) if torch.cuda.is_available() else 0  # NVML counts too many under MIG


def whole_gpus() -> int:  # NCCL needs one for each rank, and refuses MIG slices
    names = [os.getenv("CUDA_VISIBLE_DEVICES"), *map(torch.cuda.get_device_name, range(gpu_count()))]
    return 0 if "MIG" in str(names) else gpu_count()


def bound_to(device: torch.device, backend: str) -> dict[str, Any]:
    """For `init_process_group`. From torch 2.15 an unbound NCCL group picks its GPU by rank, whatever was set."""
    can_bind = backend == "nccl" and hasattr(torch.distributed.ProcessGroup, "bound_device_id")
    return {"device_id": device} if can_bind else {}


def probe(device: str) -> Machine | NoAnswer:
    """The machine, or why `device` cannot be used."""
    version = str(torch.__version__)
    packages = {"torch": version} | {name: found for name in LIBRARIES if (found := installed(name))}
    if not within(version, since=OLDEST_TORCH):
        return NoAnswer(f"torch {version} is too old. Install {OLDEST_TORCH} or later.")
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return Machine(packages, platform.python_version(), "cpu")
    if not torch.cuda.is_available():
        return NoAnswer(
            f"--device cuda, but torch {version} finds no usable GPU. "
            "Check the driver, the build and CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    try:
        torch.cuda.init()
        gpus = range(gpu_count())
        for gpu in gpus:  # is_available() is also true on a GPU that this build has no kernels for
            ones = torch.ones(2, 2, device=f"cuda:{gpu}")
            (ones @ ones).sum().item()
        free_memory = [torch.cuda.mem_get_info(gpu)[0] for gpu in gpus]
    except RuntimeError as error:
        if cause := machine_trouble(str(error)):
            return NoAnswer(f"No answer: {cause}.")
        return NoAnswer(f"torch {version} cannot run a kernel on this GPU ({error}). Use a build that suits it.")
    return Machine(
        packages,
        platform.python_version(),
        "cuda",
        torch.cuda.get_device_name(0),
        free_memory,
        bfloat16=all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus),
        exclusive=any(gpu.exclusive for gpu in visible_gpus()),
        whole_gpus=whole_gpus(),
    )
