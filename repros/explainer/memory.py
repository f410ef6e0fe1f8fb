"""Which memory a tensor covers, and what is in it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

_PLAIN = (Tensor, torch.nn.Parameter)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20


class unobserved:
    """Our own tensor operations, hidden from autograd and from every mode, ours and the user's."""

    def __enter__(self) -> None:
        self._guards = (torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *exception: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*exception)


def key_of(tensor: Tensor) -> int:
    """The same for all aliases of a tensor. One with no storage, such as a sparse one, has only itself."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:
        return tensor._cdata


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor) not in _PLAIN and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_readable(tensor: Tensor) -> bool:
    """Whether its values lie in its storage, where its strides say."""
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return not odd and not is_wrapper(tensor) and torch._C._has_storage(tensor)


class Span:
    """A readable tensor's place in memory. It does not keep that memory alive, only its key unique."""

    __slots__ = ("_storage", "conjugated", "dtype", "is_slice", "offset", "shape", "stride")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage = StorageWeakRef(storage)
        self.is_slice = tensor.numel() * tensor.element_size() < storage.nbytes()
        self.dtype, self.shape, self.stride = tensor.dtype, tuple(tensor.shape), tensor.stride()
        self.offset, self.conjugated = int(tensor.storage_offset()), tensor.is_conj()

    @property
    def place(self) -> tuple[object, ...]:
        return self._storage.cdata, self.offset, self.shape, self.stride

    @property
    def freed(self) -> bool:
        return bool(self._storage.expired())

    @property
    def bounds(self) -> tuple[int, int]:
        """In bytes."""
        extent = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True)) + 1
        return self.offset * self.dtype.itemsize, (
            self.offset + (extent if all(self.shape) else 0)
        ) * self.dtype.itemsize

    def may_overlap(self, other: Span) -> bool:
        (start, stop), (other_start, other_stop) = self.bounds, other.bounds
        return start < other_stop and other_start < stop

    def tensor(self) -> Tensor | None:
        """What is there now, unless it has been freed."""
        storage: Any = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        if storage is None or storage.nbytes() < self.bounds[1]:
            return None
        view = torch.empty(0, dtype=self.dtype, device=storage.device).set_(
            storage, self.offset, self.shape, self.stride
        )
        return view.conj() if self.conjugated else view


def same_values(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    other = other.to(one.device, one.dtype)
    return one.equal(other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def fingerprint(tensor: Tensor) -> Tensor:
    """A checksum that also notices values changing places."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in flat.view(_INTEGERS.get(flat.element_size(), torch.int64)).split(_CHUNK):
        total = total * 31 + (chunk * torch.arange(1, 2 * len(chunk) + 1, 2, device=tensor.device)).sum()
    return total
