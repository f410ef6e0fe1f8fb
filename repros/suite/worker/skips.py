"""Why a trial cannot run on this release or this machine."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping

from repros.base.versions import within
from repros.compat import torch_since
from repros.suite.catalog.trial import Trial
from repros.suite.execution.machine import Machine


def unmet_needs(trial: Trial, machine: Machine, packages: Mapping[str, str]) -> Iterator[str]:
    """Take only the first: a later check may count on the earlier ones."""
    setup, on_cpu = trial.setup, machine.device == "cpu"
    if trial.variant.cuda_only and on_cpu:
        yield "CUDA"
    for package in trial.variant.needs:
        if package.name not in packages or not within(packages[package.name], package.since):
            yield f"{package} (found {packages.get(package.name, 'none')})"
    compiles_ddp = trial.compiles and setup.ranks > 0 and not setup.fsdp
    for is_used, since, feature in (
        (setup.fsdp, "2.6", "FSDP2"),
        (setup.fsdp and on_cpu, "2.9", "FSDP2 on the CPU"),  # 2.7 and 2.8 run, but sum what they should average
        (trial.compiles, "2.1", "torch.compile"),
        (compiles_ddp and setup.checkpoint != "none", "2.6", "a compiled checkpoint under DDP"),
        (setup.scaler and on_cpu, "2.3", "GradScaler on the CPU"),
        (setup.dtype == "float16" and on_cpu, "2.2", "float16 on the CPU"),
    ):
        if is_used and not torch_since(since):
            yield f"torch {since} or later for {feature}"
    if trial.compiles and not importlib.import_module("torch._dynamo").is_dynamo_supported():
        yield "a Python that this release's torch.compile supports"
    if setup.dtype == "bfloat16" and not machine.bfloat16:
        yield "a GPU with bfloat16"
    if machine.exclusive and setup.ranks > machine.gpus:
        yield f"{setup.ranks} GPUs, because one in exclusive-process mode takes a single rank"
    if setup.fsdp and not on_cpu and machine.place(setup.ranks).backend != "nccl":
        yield f"{setup.ranks} whole GPUs, because FSDP2 on CUDA is made for NCCL"
