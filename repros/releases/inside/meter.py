"""Records how long this Python ran, and how much memory it took, apart from importing its libraries.

Those differ between releases by more than most regressions do. Like the exit recorder, it runs in any release.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any

READINGS = "REPROS_READINGS"  # a file to append to


def _memory(field: str) -> int:
    with open("/proc/self/status", "rb") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith(field.encode()))


class _Meter:
    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._left_out = 0.0, _memory("VmRSS")  # seconds and bytes
        self._has_trained = False

    def importing(self, load: Any, name: str, *args: Any) -> Any:
        """A module of the user's may do the job's work as it is imported, so only an installed one is left out."""
        (seconds, size), began, before = self._left_out, time.perf_counter(), _memory("VmRSS")
        module = load(name, *args)
        if str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__")).startswith(
            (sys.prefix, sys.base_prefix)
        ):
            self._left_out = seconds + time.perf_counter() - began, size + _memory("VmRSS") - before
        if name == "torch" and hasattr(module, "autograd"):
            self._await_backward(module.autograd)
        return module

    def _await_backward(self, autograd: Any) -> None:
        original = autograd.backward

        def backward(*args: Any, **kwargs: Any) -> Any:
            self._has_trained = True
            if autograd.backward is backward:
                autograd.backward = original
            return original(*args, **kwargs)

        autograd.backward = backward

    def record(self) -> None:
        if (torch := sys.modules.get("torch")) is None:
            return
        seconds = time.perf_counter() - self._began - self._left_out[0]
        on_cuda = hasattr(torch, "cuda") and torch.cuda.is_initialized()
        devices = range(torch.cuda.device_count()) if on_cuda else ()
        size = sum(map(torch.cuda.max_memory_allocated, devices)) if on_cuda else _memory("VmHWM") - self._left_out[1]
        with open(os.environ[READINGS], "ab", buffering=0) as file:
            file.write(f"{int(self._has_trained)} {seconds} {max(size, 0)}\n".encode())


def start() -> None:
    meter, machinery = _Meter(), sys.modules["_frozen_importlib"]
    load = machinery._find_and_load
    machinery._find_and_load = lambda *args: meter.importing(load, *args)  # type: ignore[attr-defined]
    atexit.register(meter.record)
