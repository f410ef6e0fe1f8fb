"""Find out what this interpreter can run on. This touches CUDA, so it runs in a process of its own."""

from __future__ import annotations

import os
import platform

import torch

from repros import compat
from repros.base.cuda_driver import visible_gpus
from repros.base.messages import gpu_trouble
from repros.base.versions import OLDEST_TORCH, installed, within
from repros.suite.execution.machine import Machine

LIBRARIES = ("torchvision", "timm", "diffusers", "transformers", "triton")


def _is_mig(gpus: int) -> bool:
    """Whether any of the GPUs is a slice of a card. By default NCCL refuses two ranks on slices of one."""
    names = [torch.cuda.get_device_name(gpu) for gpu in range(gpus)]
    return "MIG" in " ".join([os.environ.get("CUDA_VISIBLE_DEVICES", ""), *names])


def probe(device: str) -> Machine | str:
    """The machine, or why `device` cannot be used."""
    packages = {"torch": str(torch.__version__)}
    packages |= {name: version for name in LIBRARIES if (version := installed(name))}
    if not within(packages["torch"], since=OLDEST_TORCH):
        return f"torch {packages['torch']} is too old. Install {OLDEST_TORCH} or later."
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return Machine(packages, platform.python_version(), "cpu")
    if not torch.cuda.is_available():
        return (
            f"--device cuda, but torch {packages['torch']} finds no usable GPU. "
            "Check the driver, the build and CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    try:
        torch.cuda.init()
        gpus = range(compat.gpu_count())
        for gpu in gpus:  # is_available() is also true on a card that this build has no kernels for
            ones = torch.ones(2, 2, device=f"cuda:{gpu}")
            (ones @ ones).sum().item()
        free_memory = [torch.cuda.mem_get_info(gpu)[0] for gpu in gpus]
    except RuntimeError as error:
        if cause := gpu_trouble(str(error)):
            return f"No answer: {cause}."
        return f"torch {packages['torch']} cannot run a kernel on this GPU ({error}). Use a build that suits it."
    return Machine(
        packages,
        platform.python_version(),
        "cuda",
        torch.cuda.get_device_name(0),
        free_memory,
        bfloat16=all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus),
        exclusive=any(gpu.exclusive for gpu in visible_gpus()),
        mig=_is_mig(len(gpus)),
    )
