"""What a worker can run on."""

from __future__ import annotations

from dataclasses import dataclass, field

from repros.execution.placement import place


@dataclass(frozen=True)
class Machine:
    """The interpreter and the device that a worker found."""

    packages: dict[str, str]
    python: str
    device: str
    device_name: str = ""
    free_gpu_memory: list[int] = field(default_factory=list)
    bfloat16: bool = True

    def __str__(self) -> str:
        gpus = len(self.free_gpu_memory)
        device = f"cuda ({gpus} x {self.device_name})" if gpus else "cpu"
        backend = "nccl (gloo when ranks share a GPU)" if gpus == 1 else place(2, gpus).backend
        versions = ", ".join(f"{name} {version}" for name, version in self.packages.items())
        return f"{device}, {backend}, Python {self.python}, {versions}"
