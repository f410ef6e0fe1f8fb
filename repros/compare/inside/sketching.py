"""Make a tensor's sketch. It goes by logical order and needs no generator of torch's, so it is the same anywhere."""

from __future__ import annotations

import functools
import random

import torch
from torch import Tensor

from repros.base.rounding import TOLERANCE
from repros.compare.sketches import WIDTH, Sketch
from repros.watch.api import unobserved, values

_ROWS = 4096  # in a chunk, which is all that is ever held in float64
_NOT_FINITE = 1.5, 2.5, -2.5  # in place of NaN and the infinities
_MASKED = 1000  # times as far below zero as the largest element is from it


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Their mean square is about 1, and none is near 0. The first is 1, so a short tensor is its own sketch."""
    source = random.Random(0)
    drawn = [(0.5 + 0.93 * source.random()) * (1 if source.random() < 0.5 else -1) for _ in range(_ROWS - 1)]
    return torch.tensor([1.0, *drawn], dtype=torch.float64, device=device)


def precision_of(tensor: Tensor) -> str | None:
    if not tensor.is_floating_point():
        return None
    if (name := str(tensor.dtype).removeprefix("torch.")) == "float32" and tensor.is_cuda:
        return "float16"  # TF32 has as many digits, and convolutions use it by default
    return name if name in TOLERANCE else "float32" if name == "float64" else "bfloat16"


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sketch_of(tensor: Tensor, may_be_masked: bool = False) -> Sketch:
    """Attention's scores `may_be_masked` by numbers so large that they would hide any difference in the others."""
    with unobserved():
        flat = _real(tensor.detach()).reshape(-1)
        weights = _weights(flat.device)
        sums, squares = torch.zeros_like(weights[: WIDTH + 1]).split(WIDTH)
        for at, part in enumerate(flat.split(_ROWS * WIDTH)):
            wide = weights.new_empty(-(-len(part) // WIDTH) * WIDTH)
            wide[: len(part)], wide[len(part) :] = part, 0
            wide.nan_to_num_(*_NOT_FINITE)
            if may_be_masked:
                wide.masked_fill_(wide < -_MASKED * wide[: len(part)].max().abs().clamp(min=1), _NOT_FINITE[2])
            rows = wide.view(-1, WIDTH)
            sums.addcmul_(weights[: len(rows)] @ rows, weights[at % _ROWS])
            squares += wide @ wide
        checksum, dtype = int(values.sum_of_bits(flat)), str(tensor.dtype).removeprefix("torch.")
        size = float(squares) ** 0.5
        return Sketch(tuple(tensor.shape), dtype, precision_of(flat), checksum, size, tuple(sums.tolist()))
