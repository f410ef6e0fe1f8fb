"""Notice when code looks for a Python attribute that a tensor lacks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from repros.watch.memory import without_history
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


class _Vars(dict[str, Any]):
    """In place of a tensor's empty `__dict__`. Python's own look-up of an attribute calls none of these."""

    on_miss: Callable[[str], object]

    def _asked(self, name: Any) -> None:
        if not super().__contains__(name) and not is_machinery(sys._getframe(2)):
            self.on_miss(name)

    def __contains__(self, name: object) -> bool:
        self._asked(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._asked(name)
        return super().get(name, default)

    def __missing__(self, name: str) -> Any:
        self._asked(name)
        raise KeyError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class MissingAttributes:
    """Calls `on_miss` with the tensor and the name, unless it is torch that looked."""

    def __init__(self, on_miss: Callable[[Tensor, str], object]) -> None:
        self._on_miss, self._traps = on_miss, contextlib.ExitStack()

    def add(self, name: str) -> None:
        if not hasattr(Tensor, name) and name not in vars(Tensor):
            self._traps.enter_context(replaced(Tensor, name, _Trap(name, self._on_miss)))

    def watch_vars(self, tensor: Tensor) -> None:
        """Also tell of what is looked for in `vars(tensor)`."""
        if not vars(tensor):
            tensor.__dict__ = own = _Vars()
            own.on_miss = partial(self._on_miss, without_history(tensor))  # an alias, or the tensor would hold itself

    def clear(self) -> None:
        self._traps.close()
