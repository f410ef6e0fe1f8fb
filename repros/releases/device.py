"""Settle the device once for a whole command, without torch, so that no release can choose its own."""

from __future__ import annotations

from dataclasses import dataclass

from repros.cuda_driver import visible_gpus
from repros.errors import NoAnswer


@dataclass(frozen=True)
class Device:
    type: str
    identity: str = ""  # the cards and the driver: what decides whether a build can run on them


def resolve(choice: str) -> Device:
    if choice != "cpu" and (gpus := visible_gpus()):
        return Device("cuda", f"{', '.join(gpu.name for gpu in gpus)}; driver API {gpus[0].driver}")
    if choice == "cuda":
        raise NoAnswer(
            "--device cuda, but the driver shows no GPU. Check it and CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    return Device("cpu")
