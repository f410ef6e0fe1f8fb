"""Where a variant runs."""

from __future__ import annotations

from dataclasses import dataclass

DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
CHECKPOINTS = ("none", "reentrant", "non-reentrant")
SIZES = ("small", "reported")
DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class Setup:
    dtype: str = "float32"  # anything narrower means autocast
    ranks: int = 0  # 0 means no DDP
    scaler: bool = False
    checkpoint: str = "none"
    size: str = "small"

    @property
    def id(self) -> str:
        """The name that test ids and `--setup` use, such as `fp16-2ranks-scaler-reentrant`."""
        parts = [DTYPES.get(self.dtype, self.dtype)]
        if self.ranks:
            parts.append(f"{self.ranks}ranks" if self.ranks > 1 else "1rank")
        if self.scaler:
            parts.append("scaler")
        if self.checkpoint != "none":
            parts.append(self.checkpoint.replace("-", ""))
        return "-".join(parts)

    @property
    def full_stack(self) -> bool:
        return self.dtype == "float16" and self.ranks > 1 and self.scaler and self.checkpoint != "none"


PLAIN = Setup()
ONE_RANK = Setup(ranks=1)
TWO_RANKS = Setup(ranks=2)
FP16 = Setup("float16", scaler=True)
BF16 = Setup("bfloat16")
REENTRANT = Setup(checkpoint="reentrant")
NON_REENTRANT = Setup(checkpoint="non-reentrant")
FULL = Setup("float16", ranks=2, scaler=True, checkpoint="non-reentrant")
FULL_REENTRANT = Setup("float16", ranks=2, scaler=True, checkpoint="reentrant")
