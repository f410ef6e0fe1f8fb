"""Whether a second run, on old values, proves that the new ones change a result.

Many CUDA kernels sum in any order, so two runs may differ for no other reason. The old values are therefore run twice,
and the gap between those two is the noise. They may agree by chance, so a gap must also be above rounding, unless the
change itself was that small.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from repros.watch.api import Flag, Watch, values

_TIMES_THE_NOISE = 4
_ROUNDING = 64  # times the dtype's epsilon
_SHARE_OF_THE_CHANGE = 1 / 256
_MASKED = 1024  # an element this many times the size of those that changed is a mask, whose size says nothing
_UNREPEATABLE = (
    "A saved tensor was written to, and what reads it gives other results each time. Whether the write did harm was "
    "not checked."
)
_ALTERED = (
    "A saved tensor was written to, and your saved-tensor hooks gave backward other values again. Whether the write "
    "reached backward was not checked."
)


def _wide(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() <= 4 else tensor.double()


def _sizes(tensor: Tensor) -> Tensor:
    return _wide(tensor).abs().nan_to_num(0, 0)


def _gaps(one: Tensor, other: Tensor) -> Tensor:
    """NaN is the same as NaN, and infinitely far from all else."""
    one, other = _wide(one), _wide(other).to(one.device)
    are_alike = (one == other) | (one.isnan() & other.isnan())
    return (one - other).abs().nan_to_num(math.inf, math.inf).masked_fill(are_alike, 0)


def _total(tensor: Tensor, where: Tensor | None = None) -> Tensor:
    return (tensor if where is None else tensor.masked_fill(~where, 0)).sum(dtype=torch.float64)


def change_of(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The largest share, up to 1, by which any old tensor, the first of its pair, has changed."""
    shares = [
        (_total(_gaps(old, new)) / _total(_sizes(old))).nan_to_num(0)
        if old.shape == new.shape
        else values.always(old.device)
        for old, new in pairs
    ]
    return torch.stack([each.to(shares[0].device, torch.float64) for each in shares]).amax().clamp(max=1)


def gets_the_new(watch: Watch, unpacked: Tensor, old: Tensor | None, new: Tensor) -> Flag:
    """Of a hook that unpacks to other memory. It may have copied before the write or after, and may round."""
    is_new = ~values.differs(new, unpacked)
    if old is None or not old.shape == new.shape == unpacked.shape:
        return is_new
    to_old, to_new = (_total(_gaps(unpacked, each)) for each in (old, new))
    is_new = is_new | (to_old > _TIMES_THE_NOISE * to_new)
    is_unclear = ~is_new & (to_new <= _TIMES_THE_NOISE * to_old) & values.differs(old, new).to(is_new.device)
    watch.read_later([is_unclear], lambda flags: watch.note(_ALTERED) if any(flags) else None)
    return is_new


def is_proved(watch: Watch, result: Tensor, right: Tensor, control: Tensor, change: Tensor) -> Flag:
    """`result` is from the new values, and `right` and `control` are both from the old."""
    if not result.shape == right.shape == control.shape:
        return values.always(result.device)
    epsilon = torch.finfo(right.dtype).eps if right.is_floating_point() or right.is_complex() else 0
    change = change.to(right.device)
    rounding = (change * _SHARE_OF_THE_CHANGE).clamp(max=_ROUNDING * epsilon)
    sizes, gaps, noise = _sizes(right), _gaps(right, result), _total(_gaps(right, control))
    changed = gaps > rounding * sizes
    size = _total(sizes, sizes <= _MASKED * _total(sizes + gaps, changed) / changed.sum())
    proved = _total(gaps, changed) > _TIMES_THE_NOISE * noise + rounding * size
    is_drowned = ~proved & (change > 0) & (noise > math.sqrt(epsilon) * _total(sizes))
    watch.read_later([is_drowned], lambda flags: watch.note(_UNREPEATABLE) if any(flags) else None)
    return proved
