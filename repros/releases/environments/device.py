"""Settle the device once for a whole command, without torch, so that no release can choose its own."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from repros.base.cuda_driver import visible_gpus
from repros.base.errors import NoAnswer

AMD_DRIVER = Path("/dev/kfd")


@dataclass(frozen=True)
class Device:
    type: str
    identity: str = ""  # the cards and the driver: what decides whether a build can run on them
    warning: str = ""


def resolve(choice: str) -> Device:
    if choice != "cpu" and (gpus := visible_gpus()):
        return Device("cuda", f"{', '.join(gpu.name for gpu in gpus)}; driver API {gpus[0].driver}")
    if choice != "cpu" and AMD_DRIVER.exists():
        cause = "This machine has an AMD GPU, but other releases can be run only on NVIDIA's or on the CPU."
        if choice == "cuda":
            raise NoAnswer(f"{cause} Pass --device cpu.")
        return Device("cpu", warning=f"{cause} The CPU is used; --device cpu says so without this warning.")
    if choice == "cuda":
        raise NoAnswer(
            "--device cuda, but the driver shows no GPU. Check it and CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    return Device("cpu")
