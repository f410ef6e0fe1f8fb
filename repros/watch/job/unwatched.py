"""Notice that a `with` block, which watches only its own process, has had training done in others."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from repros.watch import patches

_NOTE = (
    "The block started other processes, by torch.multiprocessing.spawn or a fork that trained, and does not answer for "
    "them. To watch them too, run the script with `repros explain`."
)
_listeners: list[Callable[[], object]] = []


def _patch_spawn(stack: contextlib.ExitStack) -> None:
    """`spawn` and `start_processes` make one of these, under whatever name they were imported."""
    if kind := getattr(sys.modules.get("torch.multiprocessing"), "ProcessContext", None):
        original = kind.__init__

        @functools.wraps(original)
        def initialize(*args: Any, **kwargs: Any) -> None:
            for listener in list(_listeners):
                listener()
            original(*args, **kwargs)

        stack.enter_context(patches.replaced(kind, "__init__", initialize))


_patch = patches.Counted(_patch_spawn)


@contextlib.contextmanager
def other_processes_noted(note: Callable[[str], object]) -> Iterator[Callable[[], None]]:
    """Yields a function to call at each step. A fork inherits the block, and so calls it too."""
    pid, has_trained = os.getpid(), mmap.mmap(-1, 1)  # shared with forks

    def mark() -> None:
        has_trained[0] = 1

    _listeners.append(mark)
    try:
        with _patch.held():
            yield lambda: None if os.getpid() == pid else mark()
    finally:
        _listeners.remove(mark)
        if has_trained[0] and os.getpid() == pid:
            note(_NOTE)
