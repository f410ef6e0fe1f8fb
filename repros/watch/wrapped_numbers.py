"""Call an operator with a Python number where its schema has a tensor.

C++ code wraps a number as a tensor that takes no part in type promotion, and a Python kernel gets the bare number.
Python can wrap it again only while an operator of the `prims` namespace runs, so the call is made from inside one.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from repros.watch import keys

_C: Any = torch._C
NAME = "prims::repros_with_numbers"
_thread = threading.local()


def _kernel() -> None:
    _thread.result = _thread.call()


@functools.cache
def prepare() -> tuple[Any, object]:
    """The way in, and the library that must be kept for it."""
    library = _C._dispatch_library("FRAGMENT", "prims", "")
    library.define(f"{NAME.partition('::')[2]}() -> ()")
    library.impl(NAME, keys.WRITES, _kernel)
    return _C._get_operation_overload(NAME, "")[1], library


def call(schema: Any, /, *args: Any, **kwargs: Any) -> Any:
    handle = _C._dispatch_find_schema_or_throw(schema.name, schema.overload_name)
    _thread.call = functools.partial(_C._dispatch_call_boxed, handle, *args, **kwargs)
    try:
        prepare()[0](keys.WRITES)
        return _thread.result
    finally:
        _thread.call = _thread.result = None
