"""How far one tensor is from another."""

from __future__ import annotations

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(wide(tensor)))


def distance(seen: Tensor, right: Tensor, doubt: Tensor | None = None) -> float:
    """The L2 distance, less the share of each element that is in `doubt`."""
    if seen.shape != right.shape:
        return float("inf")
    if seen.dtype == right.dtype and seen.equal(right):
        return 0.0
    seen, right = wide(seen), wide(right)
    gap = (seen - right).abs().masked_fill(seen == right, 0)  # equal infinities, as in a mask, are no gap
    if doubt is not None and doubt.shape == gap.shape:
        excused = (doubt * (seen.abs() + right.abs())).minimum(2 * right.abs().max())
        gap = (gap - excused).clamp(min=0)
    return norm(gap)


def doubt_between(gradient: Tensor, right: Tensor) -> Tensor:
    """For each element, the share of an update that the gradients' own disagreement accounts for.

    Adam turns a gradient that is only rounding into a full step, in either direction. The 2 is for its squares.
    """
    gradient, right = wide(gradient), wide(right)
    return (2 * (gradient - right).abs() / (gradient.abs() + right.abs())).nan_to_num(0).clamp(max=1)
