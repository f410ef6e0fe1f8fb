"""The plugin's options and markers. Each name starts with `repros`, so that none can clash with a project's own."""

from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

from repros.suite.choices import DEFAULT_TIMEOUT, Device, Processes, Size

_FLAG = {"action": "store_true"}
_MANY = {"action": "append", "default": []}
_AS_MATRIX = "as for `repros matrix`; needs a torch version"

OPTIONS: dict[str, dict[str, Any]] = {
    "explain": {**_FLAG, "help": "watch every test, and fail one that holds a training fault"},
    "strict": {**_FLAG, "help": "as --repros-explain, and fail a test that holds a warning too"},
    "ignore": {**_MANY, "metavar": "KIND,...", "help": "do not check these kinds of finding"},
    "closely": {"metavar": "STEPS", "help": "watch every operator in these steps of each test too: 40, 40-45 or all"},
    "cases": {**_FLAG, "help": "add the built-in cases to the tests"},
    "placement": {**_FLAG, "help": "fit -n auto to the GPUs for cases of your own, as --repros-cases does"},
    "device": {"choices": get_args(Device), "default": "auto", "help": "auto runs the cases on CUDA if it can"},
    "size": {"choices": get_args(Size), "default": "small", "help": "reported uses the reports' own tensor sizes"},
    "processes": {"choices": get_args(Processes), "default": "auto", "help": "as for `repros run`"},
    "candidates": {**_FLAG, "help": "also run the variants that have never run on their device"},
    "findings": {**_FLAG, "help": "print what `repros explain` finds in each case test"},
    "json": {"type": Path, "metavar": "FILE", "help": "write the cases' results for `repros report`"},
    "setup-timeout": {"type": float, "default": DEFAULT_TIMEOUT, "metavar": "SECONDS", "help": "limit for one setup"},
    "torch": {"metavar": "VERSION", "help": "run the cases on this release, in an environment of its own"},
    "with": {**_MANY, "metavar": "REQUIREMENT", "help": _AS_MATRIX},
    "index": {**_MANY, "metavar": "URL", "help": _AS_MATRIX},
    "pre": {**_FLAG, "help": _AS_MATRIX},
    "torch-backend": {"metavar": "NAME", "help": _AS_MATRIX},
}

MARKERS = {
    "allow(*kinds)": "under --repros-explain, allow these kinds of finding in this test; with none, all",
    "case(*selectors)": "one test for each variant and setup of a case, given by its name or its file",
    "failure": "a variant that shows the fault",
    "fix": "a variant that fixes it",
    "control": "a variant that changes one ingredient",
    "candidate": "has never run on the device that it needs, and is left out unless candidates are asked for",
    "ddp": "runs under DistributedDataParallel",
    "fsdp": "runs under FSDP2",
    "compiled": "runs under torch.compile",
    "fp16": "runs under float16 autocast",
    "bf16": "runs under bfloat16 autocast",
    "checkpoint": "runs with activation checkpointing",
    "full_stack": "two ranks, float16, GradScaler and checkpointing at once",
}


def add(group: Any, name: str, spelling: str | None = None) -> None:
    """Another `spelling` sets the same value."""
    group.addoption(spelling or f"--repros-{name}", dest=f"repros_{name.replace('-', '_')}", **OPTIONS[name])
