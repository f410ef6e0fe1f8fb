"""Notice when code looks for a Python attribute that a tensor lacks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from torch import Tensor

from repros.watch.patches import replaced
from repros.watch.sites import is_machinery


class _Trap:
    """Sits on the Tensor class, so Python reaches it only when a tensor lacks the attribute itself."""

    def __init__(self, name: str, on_miss: Callable[[Tensor, str], object]) -> None:
        self._name, self._on_miss = name, on_miss

    def __get__(self, tensor: Tensor | None, kind: type) -> None:
        if tensor is None:
            raise AttributeError(f"type object {kind.__name__!r} has no attribute {self._name!r}")
        if not is_machinery(sys._getframe(1)):
            self._on_miss(tensor, self._name)
        raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")


class MissingAttributes:
    """Calls `on_miss` with the tensor and the name, unless it is torch that looked."""

    def __init__(self, on_miss: Callable[[Tensor, str], object]) -> None:
        self._on_miss, self._traps = on_miss, contextlib.ExitStack()

    def add(self, name: str) -> None:
        if not hasattr(Tensor, name) and name not in vars(Tensor):
            self._traps.enter_context(replaced(Tensor, name, _Trap(name, self._on_miss)))

    def clear(self) -> None:
        self._traps.close()
