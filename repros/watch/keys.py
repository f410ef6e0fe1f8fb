"""Two dispatch keys that torch leaves free, by which chosen operators enter Python while the rest pay nothing.

A dispatch mode would take every operator through Python, and some code behaves differently under one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from repros.watch.patches import Patch

_C: Any = torch._C
_NAMES = "TESTING_ONLY_GenericWrapper", "TESTING_ONLY_GenericMode"
# Both lie above autocast and autograd, and OPERATIONS above WRITES.
WRITES, OPERATIONS = map(_C._dispatch_key_parse, _NAMES)
BOTH = _C.DispatchKeySet(WRITES) | _C.DispatchKeySet(OPERATIONS)
switch = _C._dispatch_tls_set_dispatch_key_included  # for this thread, and any backward that it starts
is_on, is_excluded = _C._dispatch_tls_is_dispatch_key_included, _C._dispatch_tls_is_dispatch_key_excluded


@functools.cache
def _library(namespace: str, key_name: str = "") -> Any:
    """Kept for good: freeing it would unregister kernels that another thread may be running."""
    return _C._dispatch_library("IMPL", namespace, key_name)


@functools.cache
def prepare() -> None:
    """Let every operator pass both keys."""
    for name in _NAMES:
        _library("_", name).fallback_fallthrough()


def for_python_dispatch() -> Iterator[Patch]:
    """Higher-order operators, such as torch.cond, are dispatched in Python, by a table that has no fallthrough."""
    extract: Any = torch._ops.key_extractor
    yield torch._ops, "key_extractor", lambda *args: extract(*args) - BOTH


def register(name: str, key: Any, kernel: Any) -> None:
    _library(name.partition("::")[0]).impl(name, key, kernel)


@contextlib.contextmanager
def switched(writes: bool, operations: bool) -> Iterator[None]:
    before = is_on(WRITES), is_on(OPERATIONS)
    switch(WRITES, writes)
    switch(OPERATIONS, operations)
    try:
        yield
    finally:
        switch(WRITES, before[0])
        switch(OPERATIONS, before[1])
