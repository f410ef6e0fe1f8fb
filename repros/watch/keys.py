"""Two dispatch keys that torch reserves for its tests, by which chosen operators enter Python and no others.

A dispatch mode would take every operator through Python, and some code behaves differently under one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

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
    """Let every operator pass both keys. This raises if another tool has one, whose kernels ours would replace."""
    for name in _NAMES:
        if _C._dispatch_has_backend_fallback(key := _C._dispatch_key_parse(name)) or is_on(key):
            raise RuntimeError(f"another tool uses the dispatch key {name}")
    for name in _NAMES:
        _library("_", name).fallback_fallthrough()


def register(name: str, key: Any, kernel: Any) -> None:
    if _C._dispatch_has_kernel_for_dispatch_key(name, key):
        raise RuntimeError(f"another tool has a kernel for {name} on the dispatch key {_NAMES[key == OPERATIONS]}")
    _library(name.partition("::")[0]).impl(name, key, kernel)


def restorer() -> Callable[[], None]:
    """What puts this thread's keys back as they are now."""
    writes, operations = is_on(WRITES), is_on(OPERATIONS)

    def restore() -> None:
        switch(WRITES, writes)
        switch(OPERATIONS, operations)

    return restore


def switch_off() -> Callable[[], None]:
    """Returns the way back."""
    restore = restorer()
    switch(WRITES, False)
    switch(OPERATIONS, False)
    return restore
