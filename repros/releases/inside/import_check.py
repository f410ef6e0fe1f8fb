"""Import modules and print their versions as JSON. Arguments: the device, then the modules."""

from __future__ import annotations

import gc
import importlib
import json
import os
import platform
import sys
from typing import Any

from repros.base.messages import machine_trouble


def _check(device: str, *modules: str) -> dict[str, Any]:
    versions = {name: str(getattr(importlib.import_module(name), "__version__", "")) for name in modules}
    torch = sys.modules.get("torch")
    if torch and device == "cuda":
        try:
            ones = torch.ones(2, 2, device="cuda")
            (ones @ ones).sum().item()
        except Exception as error:
            unsuited = f"it cannot run a kernel on this GPU: {error}. Try --torch-backend."
            return {"problem": machine_trouble(str(error)) or unsuited}
    commit = getattr(getattr(torch, "version", None), "git_version", "")
    return {"versions": versions, "python": platform.python_version(), "commit": commit}


def main() -> None:
    gc.disable()  # collecting takes a fifth of torch's import, and this process is brief
    try:
        found = _check(*sys.argv[1:])
    except Exception as error:
        found = {"problem": f"it does not import: {type(error).__name__}: {error}"}
    print("\n" + json.dumps(found), flush=True)
    os._exit(0)  # Python's own shutdown is slow with torch loaded
