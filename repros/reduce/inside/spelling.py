"""How a script names what the job has called, and the values that it has passed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import resolve_name

from repros.reduce.inside.tensors import Seen, Unwritable
from repros.reduce.program import Code, Ref

_MOST_NUMBERS, _MOST_ITEMS = 8, 256  # in a list. More numbers would be the user's data
_TELLING = re.compile(r"\w*(target|mask|weight|bias|query|mean|var)")
OPTION = re.compile(r"[\w ,>.:()-]{0,40}")  # such as "mean" or "bij,bjk->bik", and no path


def plain(value: Any, ref_of: Callable[[Tensor], Ref]) -> Any:
    if isinstance(value, Tensor):
        return ref_of(value)
    if value is None or value is Ellipsis or type(value) is bool:
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) is str and OPTION.fullmatch(value):
        return value
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return Code(str(value))
    if isinstance(value, slice):
        return slice(*plain((value.start, value.stop, value.step), ref_of))
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        items = [plain(each, ref_of) for each in value]
        if sum(not isinstance(each, Ref) for each in items) <= _MOST_NUMBERS:
            return items if isinstance(value, list) else tuple(items)
    raise Unwritable


@functools.cache
def _defaults(function: Any) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):  # a built-in has no signature
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}
    return {}


def chosen(function: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that do not have their defaults."""
    defaults = _defaults(function)

    def is_default(name: str, value: Any) -> bool:
        return name in defaults and not isinstance(value, Tensor) and repr(value) == repr(defaults[name])

    return {name: value for name, value in kwargs.items() if not is_default(name, value)}


def name_after_parameters(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Such as `target` or `attn_mask`, for a tensor that gets no better name."""
    for name, value in [*zip(_defaults(function), args, strict=False), *kwargs.items()]:
        if isinstance(value, Seen) and value.facts.name == "x" and _TELLING.fullmatch(name):
            value.update(name=name)


@functools.cache
def form_and_name(function: Any) -> tuple[str, str]:
    name = getattr(function, "__name__", "")
    if re.fullmatch(r"_?Tensor(Base)?\.\w+", getattr(function, "__qualname__", "")) and hasattr(Tensor, name):
        return "method", name
    module = getattr(function, "__module__", None) or ""
    if module.startswith(("torch.distributed.", "torch.nn.init", "torch.autograd")):
        return "function", f"{module.removesuffix('.distributed_c10d')}.{name}"
    for public in (torch.nn.functional, torch) if module != "torch" or name.startswith("conv") else (torch,):
        if getattr(public, name, None) == function:
            return "function", f"{public.__name__}.{name}"
    if (whole := resolve_name(function) or "").startswith("aten."):
        return "function", f"torch.ops.{whole}"
    if not whole.startswith("torch."):
        raise Unwritable
    return ("method", whole.rpartition(".")[2]) if whole.startswith("torch.Tensor.") else ("function", whole)
