"""Tell from their sketches how far apart two tensors are."""

from __future__ import annotations

import math
from dataclasses import dataclass

from repros.base.rounding import TOLERANCE, is_within

WIDTH = 31  # a prime, so that no row or channel of a usual tensor falls into one sum
_OWN_ROUNDING = 1e-11  # of the sums, which two releases may add up in different orders
EPSILON = {"float64": 2**-52, "float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}


@dataclass(frozen=True, slots=True)
class Sketch:
    """Element i goes into sum i % WIDTH with a random weight, so the sums are as far apart as the tensors, give or
    take an eighth."""

    shape: tuple[int, ...]
    dtype: str
    precision: str | None  # the dtype whose tolerance applies. Whole numbers have none
    checksum: int
    size: float  # the L2 norm
    sums: tuple[float, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def gap(one: Sketch, other: Sketch) -> float:
    return math.dist(one.sums, other.sums) if one.elements == other.elements else math.inf


def error(one: Sketch, other: Sketch) -> float:
    """Relative to the larger of the two. It is 1 if they have nothing in common."""
    if is_same(one, other):
        return 0.0
    apart, size = gap(one, other), max(one.size, other.size)
    return apart / size if size and math.isfinite(apart) else float(apart > 0)


def is_same(one: Sketch, other: Sketch) -> bool:
    """Bit for bit."""
    is_alike = (one.dtype, one.checksum) == (other.dtype, other.checksum)
    return is_alike and is_within(gap(one, other), one.size, _OWN_ROUNDING)


def tolerance(*precisions: str | None) -> float:
    """That of the coarsest."""
    return max((TOLERANCE[each] for each in precisions if each), default=_OWN_ROUNDING)


def agree(one: Sketch, other: Sketch) -> bool:
    return is_within(gap(one, other), max(one.size, other.size), tolerance(one.precision, other.precision))
