"""Replace attributes, and put them back. This needs no torch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if vars(owner).get(name) is stand_in:  # if not, a library has wrapped it since, and counts on its wrapper
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


class Counted:
    """A stack of patches that stay in place for as long as anyone holds them, on whichever thread."""

    def __init__(self, install: Callable[[contextlib.ExitStack], object] = lambda _: None) -> None:
        self._install, self._holders = install, 0
        self._lock, self.stack = threading.RLock(), contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        try:
            with self._lock:
                self._holders += 1
                if self._holders == 1:
                    self._install(self.stack)
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self.stack.close()
