"""Compare values on their device. Each answer is a flag that stays there, because reading it would stall a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Flag = Tensor  # one bool
_WORDS = {1: torch.uint8, 2: torch.int16}  # and int32 for the rest: in int64, two flipped signs would cancel
_CHUNK, _CPU_CHUNK = 1 << 22, 1 << 15  # words: few launches on a GPU, and within the cache on a CPU
_ODD = -0x61C8864680B583EB  # the golden ratio in 64 bits


def always(device: torch.device) -> Flag:
    return torch.ones((), dtype=torch.bool, device=device)


def differs(one: Tensor, other: Tensor) -> Flag:
    """NaN is the same as NaN."""
    if one.shape != other.shape:
        return always(one.device)
    other = other.to(one.device, one.dtype)
    if one.is_floating_point() and one.element_size() == 1:  # few operators take float8
        one, other = one.view(torch.uint8), other.view(torch.uint8)
    return ((one != other) & ((one == one) | (other == other))).any()


def any_of(flags: Sequence[Flag]) -> Flag:
    return flags[0] if len(flags) == 1 else torch.stack([flag.to(flags[0].device) for flag in flags]).any()


def fingerprint(tensor: Tensor) -> Tensor:
    """A checksum that also notices values changing places."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    chunks = words.split(_CPU_CHUNK if tensor.is_cpu else _CHUNK)
    weights = torch.arange(1, max(len(chunks), len(chunks[0])) + 1, device=tensor.device).mul_(_ODD)
    weights.bitwise_xor_(weights >> 29).bitwise_or_(1)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in chunks]
    return sums[0] if len(sums) == 1 else (torch.stack(sums) * weights[: len(sums)]).sum()


def read(flags: Iterable[Flag]) -> dict[int, bool]:
    """Each flag's value by its id, with one read for each device."""
    by_device = defaultdict(list)
    for flag in flags:
        by_device[flag.device].append(flag)
    values: dict[int, bool] = {}
    for together in by_device.values():
        values.update(zip(map(id, together), torch.stack(together).tolist(), strict=True))
    return values
