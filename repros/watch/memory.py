"""Which memory a tensor covers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from repros.watch import compat, keys
from repros.watch.weak import WeakStorage

_C: Any = torch._C
PLAIN = (Tensor, torch.nn.Parameter)
_TRACED = ("FakeTensor", "FunctionalTensor")  # a compiler's, with no values

# Private attributes, for subscribers. These getters cost no Python frame.
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
address_of: Callable[[Tensor | torch.UntypedStorage], int] = attrgetter("_cdata")  # of the C++ object


def version_if_any(tensor: Tensor) -> int | None:
    """A tensor that was made in inference mode has none."""
    return None if tensor.is_inference() else version_of(tensor)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[unobserved] = []


_thread = _PerThread()


class unobserved:
    """Our own tensor operations, hidden from autograd, from the watch and from the user's modes."""

    def __enter__(self) -> None:
        self._had_grad, self._guards = torch.is_grad_enabled(), list[Any]()
        _thread.open.append(self)
        try:
            hiding = _C._ExcludeDispatchKeyGuard(keys.BOTH)
            for guard in (_C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch(), hiding):
                self._guards.append(guard)
                guard.__enter__()
            _C._set_grad_enabled(False)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: Any) -> None:
        if self in _thread.open:
            while self._guards:
                self._guards.pop().__exit__(None, None, None)
            _C._set_grad_enabled(self._had_grad)
            _thread.open.remove(self)

    @staticmethod
    def end_all() -> None:
        """Ctrl-C can land inside `__enter__` or `__exit__`, and the job may go on after it."""
        while _thread.open:
            _thread.open[-1].__exit__()


def whole_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def key_of(tensor: Tensor) -> int:
    """The same for all aliases of a tensor. One with no storage, such as a sparse one, has only itself."""
    try:
        key: int = _C._storage_id(tensor)
    except RuntimeError:
        key = tensor._cdata
    return key


def share_a_counter(one: Tensor, other: Tensor) -> bool:
    """Views and `detach` share a version counter and `.data` does not. Only moving it tells which."""
    if one._version != other._version:
        return False
    version = one._version
    compat.set_version(one, version + 1)
    shared: bool = other._version != version
    compat.set_version(one, version)
    return shared


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN and _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def without_history(tensor: Tensor) -> Tensor:
    """An alias that shares its version counter, made out of sight of the user's modes."""
    with _C._ExcludeDispatchKeyGuard(keys.BOTH):
        if is_wrapper(tensor):
            return tensor.detach()
        with _C._DisableTorchDispatch():
            return tensor.detach()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Unseen by autograd's version check. One whose elements share memory, as an expanded one's do, is left alone."""
    if not any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
        with torch.inference_mode(tensor.is_inference()), unobserved():
            tensor.data.copy_(values)


def is_traced(tensor: Tensor) -> bool:
    return type(tensor).__name__ in _TRACED


def is_readable(tensor: Tensor) -> bool:
    """Whether its values lie in its storage, where its strides say."""
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided
    return not odd and not is_wrapper(tensor) and _C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def sparse_values(tensor: Tensor) -> Tensor | None:
    if type(tensor) not in PLAIN or not str(tensor.layout).startswith("torch.sparse"):
        return None
    with unobserved():
        return tensor._values() if tensor.is_sparse else tensor.values()


def has_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def _inner(wrapper: Any) -> list[Tensor]:
    if is_traced(wrapper):
        return []
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else None
    if not isinstance(names, list | tuple):
        names = [*vars(wrapper), *getattr(type(wrapper), "__slots__", ())]
    values = [getattr(wrapper, name, None) for name in names]
    return [value for value in values if isinstance(value, Tensor) and value is not wrapper]


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The readable tensors that hold its values: itself, or what a wrapper subclass such as DTensor wraps."""
    if is_readable(tensor):
        return [tensor]
    return [part for inner in _inner(tensor) for part in parts_of(inner)] if is_wrapper(tensor) else []


def local_part(tensor: Tensor) -> Tensor | None:
    """Itself, or this rank's part of a DTensor, if its values can be read now. FSDP empties the storages of some."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor) if type(tensor) not in PLAIN else tensor
    if torch.nn.parameter.is_lazy(part) or is_traced(part) or not is_readable(part):
        return None
    return part if part.numel() and not part._is_zerotensor() and part.untyped_storage().nbytes() else None


def parts_in(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """With each wrapper replaced by its parts."""
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return [part for each in tensors for part in (parts_of(each) if is_wrapper(each) else [each])]
    return tensors


class WeakStorages:
    """Whole storages, which are far cheaper to add than a Span."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[WeakStorage, torch.dtype]] = {}

    def add(self, key: int, tensor: Tensor) -> None:
        if key not in self._held and _C._has_storage(tensor) and not tensor.is_quantized:
            self._held[key] = WeakStorage(tensor.untyped_storage()), tensor.dtype

    def still_alive(self) -> list[Tensor]:
        """Each as one flat tensor."""
        alive = [(storage, dtype) for weak, dtype in self._held.values() if (storage := weak.get()) is not None]
        with unobserved():
            return [torch.empty(0, dtype=dtype, device=storage.device).set_(storage) for storage, dtype in alive]


def outside_transforms(tensor: Tensor) -> Tensor:
    """What vmap and the like have wrapped."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


class Span:
    """A readable tensor's place in memory. It does not keep that memory alive, only its key unique."""

    __slots__ = ("_conjugated", "_negated", "_storage", "dtype", "key", "offset", "shape", "storage_bytes", "stride")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage, self.key, self.storage_bytes = WeakStorage(storage), storage._cdata, storage.nbytes()
        self.dtype, self.shape, self.stride = tensor.dtype, tensor.shape, tensor.stride()
        self.offset: Any = tensor.storage_offset()
        self._conjugated, self._negated = tensor.is_conj(), tensor.is_neg()

    @property
    def place(self) -> tuple[object, ...]:
        return self.key, self.offset, self.shape, self.stride, self.dtype, self._conjugated, self._negated

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def freed(self) -> bool:
        return self._storage.is_freed

    @property
    def period(self) -> int | None:
        """The shortest stride, in bytes, that leaves a gap. A column's is its matrix's row."""
        extent = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and stride > extent:
                return stride * self.dtype.itemsize
            extent += (size - 1) * stride
        return None

    def bounds(self, period: int | None = None) -> tuple[int, int]:
        """In bytes: from the start of the storage, or else from the start of each `period`."""
        if not all(self.shape):
            return 0, 0
        width = self.dtype.itemsize
        steps = [(size - 1, stride * width) for size, stride in zip(self.shape, self.stride, strict=True)]
        start = self.offset * width % period if period else self.offset * width
        stop = start + width + sum(count * step for count, step in steps if not period or step % period)
        return (0, period) if period and stop > period else (start, stop)

    def may_overlap(self, other: Span) -> bool:
        pairs = ((self.bounds(period), other.bounds(period)) for period in {None, self.period, other.period})
        return all(ours[0] < theirs[1] and theirs[0] < ours[1] for ours, theirs in pairs)

    def tensor(self) -> Tensor | None:
        """What is there now, unless it has been freed."""
        storage = self._storage.get()
        if storage is None or storage.nbytes() < self.bounds()[1]:
            return None
        view = torch.empty(0, dtype=self.dtype, device=storage.device)
        view.set_(storage, self.offset, self.shape, self.stride)
        view = view.conj() if self._conjugated else view
        return torch._neg_view(view) if self._negated else view
