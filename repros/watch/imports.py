"""Act on a module once it has been imported, without importing it. This file runs in any Python of a job."""

from __future__ import annotations

import importlib.util
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


class AfterImport:
    """Calls `then` with the module: at once if it is there already, and never after `cancel`."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then, self._searching = name, then, False
        if sys.modules.get(name) is not None:
            then(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_then(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:  # a shim may import the real one in turn
                    self.cancel()
                    self._then(sys.modules[name])

            loader.exec_module = execute_then
        return spec
