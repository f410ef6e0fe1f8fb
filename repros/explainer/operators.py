"""Which arguments an operator writes to, read once from its schema."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repros import compat

_STATISTICS = ("running_mean", "running_var")
_COMPLEX_ALGEBRA = ("linalg", "fft", "cholesky", "solve", "qr", "lu_", "dot", "conv")
_NO_UPDATE = ("backward", "no_update", "no_training", "functional")


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@dataclass(frozen=True)
class Operator:
    name: str
    written: Mapping[str, int]  # each written argument's position
    is_view: bool = False
    training_flag: int | None = None  # it writes only when this argument is true
    is_batch_norm: bool = False
    fills_own_saves: bool = False  # it saves a buffer first and fills it after, as RReLU does its noise
    leaves_values: bool = False  # it changes shapes, or returns before the data arrives
    may_conjugate: bool = False  # its kernel may make lazily conjugated views
    bumps_inside: bool = False  # its kernel, not a dispatch layer above ours, moves the version counters
    bumps_first: bool = False  # they may have moved before we see the call
    is_pure: bool = False  # it can be run a second time unnoticed

    def targets(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        if self.training_flag is not None and not args[self.training_flag]:
            return []
        chosen = (args[at] if at < len(args) else kwargs.get(name) for name, at in self.written.items())
        return list(tensors_in(chosen))


def describe(func: Any) -> Operator:
    schema = getattr(func, "_schema", None)
    if schema is None or not isinstance(func, torch._ops.OpOverload):  # a higher-order operator
        return Operator(str(func), {})
    positions = {argument.name: at for at, argument in enumerate(schema.arguments)}
    written = {a.name: positions[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    # Schemas leave out three kinds of write: running statistics, a collective's output, and RReLU's noise.
    is_batch_norm = "batch_norm" in schema.name and not any(word in schema.name for word in _NO_UPDATE)
    if is_batch_norm:
        written |= {name: positions[name] for name in _STATISTICS if name in positions}
    is_collective = schema.name.startswith("c10d::") and schema.name.endswith("_")
    if is_collective:
        written[schema.arguments[0].name] = 0
    is_rrelu = schema.name.startswith("aten::rrelu_with_noise")
    is_aten, has_version_kernel = schema.name.startswith("aten::"), _has_kernel(func, "ADInplaceOrView")
    # A derivative written in C++ turns the version layer off beneath itself. Other extensions run with it on.
    keeps_layer_on = bool(written) or not _has_kernel(func, "Autograd") or compat.is_custom_op(func)
    return Operator(
        name=str(func),
        written=written,
        is_view=not written and any(value.alias_info for value in schema.returns),
        training_flag=positions.get("training") if is_batch_norm else None,
        is_batch_norm=is_batch_norm,
        fills_own_saves=is_batch_norm or is_rrelu,
        leaves_values=is_collective or torch.Tag.inplace_view in func.tags,
        may_conjugate=any(word in schema.name for word in _COMPLEX_ALGEBRA),
        bumps_inside=not has_version_kernel and (bool(written) and not schema.returns if is_aten else keeps_layer_on),
        bumps_first=has_version_kernel and not is_aten,
        is_pure=is_aten and not written and torch.Tag.nondeterministic_seeded not in func.tags,
    )


def _has_kernel(func: Any, key: str) -> bool:
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))
    except RuntimeError:  # a TorchScript operator, unknown to the dispatcher
        return True
