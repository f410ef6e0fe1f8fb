"""Where a variant runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
CHECKPOINTS = ("none", "reentrant", "non-reentrant")
COMPILERS = {"none": "", "eager": "dynamo", "aot_eager": "aot", "inductor": "inductor"}  # torch.compile's backends
LOSS_SCALE = 256.0  # GradScaler's default overflows on a first step, which it then skips


@dataclass(frozen=True)
class Setup:
    dtype: str = "float32"  # anything narrower means autocast
    ranks: int = 0  # 0 means no DDP
    scaler: bool = False
    checkpoint: str = "none"
    size: str = "small"
    fsdp: bool = False  # the ranks shard the model with FSDP2, in place of DDP
    compile: str = "none"

    @property
    def id(self) -> str:
        """The name that test ids and `--setup` use, such as `fp16-2ranks-scaler-reentrant`."""
        parts = [DTYPES.get(self.dtype, self.dtype)]
        if self.ranks:
            parts.append(f"{self.ranks}ranks" if self.ranks > 1 else "1rank")
        if self.fsdp:
            parts.append("fsdp")
        if self.scaler:
            parts.append("scaler")
        if self.checkpoint != "none":
            parts.append(self.checkpoint.replace("-", ""))
        if self.compile != "none":
            parts.append(COMPILERS.get(self.compile, self.compile))
        return "-".join(parts)

    @property
    def full_stack(self) -> bool:
        return self.dtype == "float16" and self.ranks > 1 and self.scaler and self.checkpoint != "none"

    def check(self) -> None:
        """Not on construction: a result file from a later release may hold other values."""
        for name, choices in {"dtype": DTYPES, "checkpoint": CHECKPOINTS, "compile": COMPILERS}.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{self}: {name} is one of {tuple(choices)}")
        if self.ranks < (1 if self.fsdp else 0):
            raise ValueError(f"{self}: ranks is 0 or more, and with fsdp 1 or more")


# What a reference leaves out of the setup of the run that it judges.
AS_REFERENCE: dict[str, Any] = {"ranks": 0, "checkpoint": "none", "fsdp": False, "compile": "none"}

PLAIN = Setup()
ONE_RANK = Setup(ranks=1)
TWO_RANKS = Setup(ranks=2)
FP16 = Setup("float16", scaler=True)
BF16 = Setup("bfloat16")
REENTRANT = Setup(checkpoint="reentrant")
NON_REENTRANT = Setup(checkpoint="non-reentrant")
FULL = Setup("float16", ranks=2, scaler=True, checkpoint="non-reentrant")
FULL_REENTRANT = Setup("float16", ranks=2, scaler=True, checkpoint="reentrant")
FSDP = Setup(ranks=2, fsdp=True)
FULL_FSDP = Setup("float16", ranks=2, scaler=True, checkpoint="non-reentrant", fsdp=True)
COMPILED = Setup(compile="aot_eager")  # Dynamo and AOTAutograd decide what is saved, and need no C++ compiler
FULL_COMPILED = Setup("float16", ranks=2, scaler=True, checkpoint="non-reentrant", compile="aot_eager")
