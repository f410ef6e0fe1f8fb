"""Settle the device once for a whole command, without torch, so that no release can choose its own."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from repros.errors import NoAnswer


@dataclass(frozen=True)
class Device:
    type: str
    identity: str = ""  # the cards and the driver: what decides whether a build can run on them


def _visible_gpus() -> str | None:
    """Asks the driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, version, handle, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    names = []
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(handle), ordinal)
        driver.cuDeviceGetName(name, len(name), handle)
        names.append(name.value.decode(errors="replace"))
    return f"{', '.join(names)}; driver API {version.value}"


def resolve(choice: str) -> Device:
    if choice != "cpu" and (gpus := _visible_gpus()):
        return Device("cuda", gpus)
    if choice == "cuda":
        raise NoAnswer(
            "--device cuda, but the driver shows no GPU. Check it and CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    return Device("cpu")
