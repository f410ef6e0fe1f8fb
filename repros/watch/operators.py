"""Which arguments an operator writes to, read once from its schema."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from repros.watch import wrapped_numbers

_C: Any = torch._C
_NUMBERS = {bool, int, float, complex}
_STATISTICS = ("running_mean", "running_var")
_FILLS = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_")
_COLLECTIVES = ("c10d::", "_c10d_functional::", "c10d_functional::")


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


@dataclass
class Operator:
    name: str
    written: Mapping[str, int] = field(default_factory=dict)  # each written argument's position
    schema: Any = None
    training_flag: int | None = None  # it writes only when this argument is true
    is_batch_norm: bool = False
    fills_own_saves: bool = False  # it saves a buffer first and fills it after, as RReLU does its noise
    is_collective: bool = False  # so it may return before its data arrives
    is_opaque: bool = False  # a kernel that may write to any of its arguments, or to none
    rebinds: bool = False  # it puts the tensor on other memory

    def targets(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        if self._writes_only_self and type(args[0]) is Tensor:
            return [args[0]]
        if self.training_flag is not None and not args[self.training_flag]:
            return []
        return tensors_in([args[at] if at < len(args) else kwargs.get(name) for name, at in self.written.items()])

    def unread(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The tensors whose values do not matter to it."""
        if self._ignores_first:
            return tensors_in(args[:1])
        return tensors_in([kwargs["out"]]) if "out" in kwargs else []

    @functools.cached_property
    def _ignores_first(self) -> bool:
        name = self.name.split(".")[1]
        return name in _FILLS or name.startswith("new_") or name.endswith("_like")

    @functools.cached_property
    def only_allocates(self) -> bool:
        """Its output holds whatever lay in that memory before."""
        return self.name.startswith(("aten.empty", "aten.new_empty", "aten._empty", "aten.resize_"))

    @functools.cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self._overload[2]

    @functools.cached_property
    def takes_lists(self) -> bool:
        """Of tensors."""
        return any("List[" in (kind := str(each.type)) and "Tensor" in kind for each in self.schema.arguments)

    @functools.cached_property
    def _writes_only_self(self) -> bool:
        return self.written == {"self": 0}

    @functools.cached_property
    def _overload(self) -> Any:
        return _C._get_operation_overload(self.schema.name, self.schema.overload_name)

    @functools.cached_property
    def _refusing_numbers(self) -> list[int]:
        """The positions of its tensor arguments, unless it takes numbers for them anyway."""
        if _C._should_allow_numbers_as_tensors(self.schema.name.removeprefix("aten::")):
            return []
        return [at for at, each in enumerate(self.schema.arguments) if str(each.type) in ("Tensor", "Optional[Tensor]")]

    def function_for(self, args: Sequence[Any]) -> Any:
        """What runs it on these. Not `redispatch`, which always refuses a Python number in place of a tensor."""
        for at in self._refusing_numbers:
            if at < len(args) and type(args[at]) in _NUMBERS:
                return functools.partial(wrapped_numbers.call, self.schema)
        return self._overload[0]

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether it can be run a second time unnoticed."""
        return self.name.startswith("aten.") and not self.written and not self.is_random


def full_name(schema: Any) -> str:
    return f"{schema.name}.{schema.overload_name}" if schema.overload_name else str(schema.name)


def _written(schema: Any) -> dict[str, int]:
    arguments = schema.arguments
    written = {each.name: at for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write}
    if "batch_norm" in schema.name or "rrelu" in schema.name:
        # It knows of writes that schemas leave out. It is not asked of all, because some make it print warnings.
        info, side = _C._SchemaInfo(schema), _C._SchemaArgType.input
        written |= {each.name: at for at, each in enumerate(arguments) if info.is_mutable(_C._SchemaArgument(side, at))}
    # Neither knows of a collective's output, or of the statistics that SyncBatchNorm's operators update.
    if schema.name.startswith("c10d::") and schema.name.endswith("_") and "barrier" not in schema.name:
        written[arguments[0].name] = 0
    if schema.name.startswith(("aten::batch_norm_gather_stats", "aten::batch_norm_update_stats")):
        written |= {each.name: at for at, each in enumerate(arguments) if each.name in _STATISTICS}
    return written


def is_composite(name: str) -> bool:
    """Then the operators that it is made of are seen, and it need not be."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(has("CompositeImplicitAutograd") and not has("CPU") and not has("CUDA"))


def is_view(operator: Operator) -> bool:
    returns_an_alias = any(value.alias_info for value in operator.schema.returns)
    return not operator.written and (returns_an_alias or operator.schema.name == "aten::_unsafe_view")


def describe(schema: Any) -> Operator:
    written = _written(schema)
    is_batch_norm = "batch_norm" in schema.name and "running_mean" in written
    names = [each.name for each in schema.arguments] if is_batch_norm else []
    return Operator(
        name=f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}",
        written=written,
        schema=schema,
        training_flag=names.index("training") if "training" in names and not schema.arguments[-1].is_out else None,
        is_batch_norm=is_batch_norm,
        fills_own_saves=is_batch_norm or schema.name.startswith("aten::rrelu_with_noise"),
        rebinds=schema.name == "aten::set_",
        is_collective=schema.name.startswith(_COLLECTIVES) and not schema.name.endswith("wait_tensor"),
    )
