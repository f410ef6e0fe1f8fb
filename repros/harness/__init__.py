"""What a case declares itself with. Importing this does not import torch; `repros.harness.run` does."""

from repros.harness.case import Case, Fails, Package, Variant, control, failure, fix
from repros.harness.setups import (
    BF16,
    FP16,
    FULL,
    FULL_REENTRANT,
    NON_REENTRANT,
    ONE_RANK,
    PLAIN,
    REENTRANT,
    TWO_RANKS,
    Setup,
)
from repros.harness.signatures import NoGradient, Notes, Overwritten, Raises, WrongValues

__all__ = [
    "BF16",
    "FP16",
    "FULL",
    "FULL_REENTRANT",
    "NON_REENTRANT",
    "ONE_RANK",
    "PLAIN",
    "REENTRANT",
    "TWO_RANKS",
    "Case",
    "Fails",
    "NoGradient",
    "Notes",
    "Overwritten",
    "Package",
    "Raises",
    "Setup",
    "Variant",
    "WrongValues",
    "control",
    "failure",
    "fix",
]
