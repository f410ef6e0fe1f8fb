"""Two numbers for each parameter, from a sample of it, by which replicas are compared."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from repros.watch.api import unobserved, values

_TOLERANCE = 2e-6  # of the sample's size: ranks on different hardware round differently


def _in_memory_order(tensor: Tensor) -> Tensor:
    """So that sampling one in channels_last copies nothing. DDP has checked that the ranks' strides agree."""
    return tensor if tensor.is_contiguous() else tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1])


@functools.lru_cache(maxsize=8)
def _rows(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each element of a table with a row for each sample lies in their concatenation, and which are padding."""
    counts, columns = torch.tensor(lengths, device="cpu")[:, None], torch.arange(max(lengths), device="cpu")
    is_padding = columns >= counts
    return (counts.cumsum(0) - counts + columns).masked_fill(is_padding, 0).to(device), is_padding.to(device)


def of(parameters: Sequence[Tensor]) -> list[Tensor]:
    """The sum of each one's sample, and then the sum of its magnitudes, in a few kernels."""
    device = parameters[0].device
    with unobserved():
        samples = [values.spread(_in_memory_order(each)).to(device) for each in parameters]
        positions, is_padding = _rows(tuple(map(len, samples)), device)
        table = torch.cat(samples).float()[positions].masked_fill_(is_padding, 0)
        return [table.sum(1), table.abs().sum(1)]


def differing(ours: str, theirs: str) -> list[int]:
    """The positions of those that differ, given each rank's numbers as JSON."""
    if ours == theirs:
        return []
    one, other = json.loads(ours), json.loads(theirs)
    if len(one) != len(other):  # the ranks have different layers on purpose
        return []
    count = len(one) // 2
    gaps = [max(abs(one[at] - other[at]), abs(one[at + count] - other[at + count])) for at in range(count)]
    return [at for at, gap in enumerate(gaps) if gap > _TOLERANCE * one[at + count]]
