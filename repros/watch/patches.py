"""Stand-ins for the entry points that no hook or kernel reaches. Each calls the original."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from repros.watch.imports import AfterImport

Patch = tuple[Any, str, Any]  # the owner, the attribute and its stand-in


@contextlib.contextmanager
def _patched(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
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


def apply(stack: contextlib.ExitStack, patches: Iterable[Patch]) -> None:
    for patch in patches:
        stack.enter_context(_patched(*patch))


def apply_on_import(stack: contextlib.ExitStack, name: str, patches: Callable[[Any], Iterable[Patch]]) -> None:
    stack.callback(AfterImport(name, lambda module: apply(stack, patches(module))).cancel)


class Counted:
    """Patches that are in place for as long as anyone holds them, on whichever thread."""

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self._install, self._holders = install, 0
        self._lock, self._stack = threading.RLock(), contextlib.ExitStack()

    def hold(self) -> None:
        with self._lock:
            if not self._holders:
                try:
                    self._install(self._stack)
                except BaseException:
                    self._stack.close()
                    raise
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._stack.close()
