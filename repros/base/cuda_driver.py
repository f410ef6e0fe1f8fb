"""List the GPUs through the CUDA driver, without torch.

Once initialised, the driver ignores changes to CUDA_VISIBLE_DEVICES and does not survive a fork. So this file runs
itself as a script for each query, and imports nothing of this package.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
from typing import NamedTuple

_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, CU_COMPUTEMODE_EXCLUSIVE_PROCESS


class Gpu(NamedTuple):
    name: str
    driver: int  # its API version
    exclusive: bool  # it takes one process at a time


def _ask() -> list[Gpu]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, version, handle, mode = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    driver.cuDriverGetVersion(ctypes.byref(version))
    gpus, name = [], ctypes.create_string_buffer(256)
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(handle), ordinal)
        driver.cuDeviceGetName(name, len(name), handle)
        if hasattr(driver, "cuDeviceGetAttribute"):  # a shim may offer only the calls above
            driver.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, handle)
        gpus.append(Gpu(name.value.decode(errors="replace"), version.value, mode.value == _EXCLUSIVE_PROCESS))
    return gpus


def visible_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES shows now. A driver that crashes shows none."""
    done = subprocess.run([sys.executable, "-I", "-S", __file__], capture_output=True, stdin=subprocess.DEVNULL)
    return [] if done.returncode else [Gpu(*gpu) for gpu in json.loads(done.stdout.splitlines()[-1])]


if __name__ == "__main__":
    print("\n" + json.dumps(_ask()))
