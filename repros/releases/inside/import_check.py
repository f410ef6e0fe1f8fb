"""Runs inside an environment, and prints what is really imported there.

Arguments: a device to import them on, or "metadata" to import nothing; then PACKAGE==VERSION for each release to check.
"""

from __future__ import annotations

import gc
import importlib
import importlib.util
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from repros.base.messages import machine_trouble
from repros.base.versions import installed, release


def _module_of(package: str) -> str | None:
    tops = {file.parts[0].removesuffix(".py") for file in metadata.files(package) or () if file.suffix == ".py"}
    usual = package.replace("-", "_")
    return usual if usual in tops else min((top for top in tops if top.isidentifier()), default=None)


def _problem(package: str, version: str, load: bool) -> str | None:
    if (name := _module_of(package)) is None:
        return None
    spec = importlib.util.find_spec(name)
    if spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(Path(sys.prefix).resolve()):
        return f"`import {name}` finds {spec.origin}, not the environment's. Run from another folder."
    if load:
        claimed = str(getattr(importlib.import_module(name), "__version__", version))
        if claimed[:1].isdigit() and release(claimed) != release(version):
            return f"`import {name}` gives version {claimed}, not {version}"
    return None


def _inspect(device: str, pins: dict[str, str]) -> dict[str, Any]:
    for package, version in pins.items():
        found = installed(package)
        if found is None or release(found) != release(version):
            return {"problem": f"the environment holds {package} {found}, not {version}", "is_changed": True}
        if problem := _problem(package, version, load=device != "metadata"):
            return {"problem": problem}
    builds = {package: installed(package) for package in pins}
    torch = sys.modules.get("torch")
    if torch and "torch" in pins:
        builds["torch"] = str(getattr(torch, "__version__", builds["torch"]))
    if torch and device == "cuda":
        try:
            ones = torch.ones(2, 2, device="cuda")
            (ones @ ones).sum().item()
        except Exception as error:
            unsuited = f"it cannot run a kernel on this GPU: {error}. Try --torch-backend."
            return {"problem": machine_trouble(str(error)) or unsuited}
    commit = getattr(getattr(torch, "version", None), "git_version", "")
    return {"builds": builds, "python": platform.python_version(), "commit": commit}


def main() -> None:
    gc.disable()  # collecting takes a fifth of torch's import, and this process is brief
    device, *pins = sys.argv[1:]
    wanted = dict(pin.split("==") for pin in pins)
    try:
        sys.path.insert(0, os.getcwd())  # as `python -m` and `python -c` would have it
        found = _inspect("metadata", wanted)
        del sys.path[0]
        if device != "metadata" and "problem" not in found:
            found = _inspect(device, wanted)
    except Exception as error:
        found = {"problem": f"it does not import: {type(error).__name__}: {error}"}
    print("\n" + json.dumps(found), flush=True)
    os._exit(0)  # without taking torch apart first
