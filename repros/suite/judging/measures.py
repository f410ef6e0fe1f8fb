"""How far one tensor is from another."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from repros.base.rounding import FLOOR, is_within


def portable(tensor: Tensor) -> Tensor:
    """Whole, dense, on the CPU, in a dtype with the usual operators. For a DTensor, every rank must call this."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor().clone()  # which waits for the collective
    tensor = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_float8 else tensor).cpu()


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and one.equal(other)


def is_finite(tensor: Tensor) -> bool:
    """A finite sum settles it at a fraction of the cost."""
    return math.isfinite(abs(tensor.sum().item())) or bool(tensor.isfinite().all())


def size(tensor: Tensor) -> float:
    """The L2 norm of its finite elements."""
    norm = float(torch.linalg.vector_norm(wide(tensor)))
    return norm if math.isfinite(norm) else float(torch.linalg.vector_norm(wide(tensor[tensor.isfinite()])))


def difference(one: Tensor, other: Tensor) -> Tensor:
    """An infinity that both have, as in a mask, is no difference."""
    one, other = wide(one), wide(other)
    return (one - other).masked_fill(one == other, 0)


def distance(seen: Tensor, right: Tensor, allowance: Tensor | float = 0.0) -> float:
    """The L2 distance, minus an `allowance` for each element."""
    if seen.shape != right.shape:
        return math.inf
    if same(seen, right):
        return 0.0
    return float(torch.linalg.vector_norm((difference(seen, right).abs() - allowance).clamp(min=0)))


def floor_among(tensors: Iterable[Tensor | None]) -> float:
    """The least norm to measure the error of one of them against."""
    return FLOOR * math.hypot(*(size(tensor) for tensor in tensors if tensor is not None))


def is_close(seen: Tensor, right: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    return (gap := distance(seen, right)) == 0 or is_within(gap, size(right), tolerance, floor)


def last_place(tensor: Tensor) -> Tensor:
    """One unit in the last place (ULP) of each element."""
    if not tensor.is_floating_point() and not tensor.is_complex():
        return torch.zeros(tensor.shape, dtype=torch.float64)
    limits = torch.finfo(tensor.dtype)
    return limits.eps * wide(tensor).abs().nan_to_num(0, 0).clamp(min=limits.tiny).log2().floor().exp2()
