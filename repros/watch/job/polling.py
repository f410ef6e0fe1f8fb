"""Poll a job's processes, to notice any that has loaded torch and is not watched."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from repros.base.processes import table

_SECONDS = 0.1  # `import torch` goes on for several times as long once its library is loaded, so none slips through


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float = _SECONDS) -> Iterator[None]:
    """Call `action` again and again during the block, on a thread of its own."""
    is_over = threading.Event()

    def repeat() -> None:
        while not is_over.wait(seconds):
            with contextlib.suppress(Exception):  # a test may have mocked what it calls
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@contextlib.contextmanager
def torch_processes(root: int, only_new: bool = False) -> Iterator[dict[int, str]]:
    """Yields the commands, by pid, of those in `root`'s tree that are seen with torch loaded. It fills as it goes."""
    since = time.clock_gettime(time.CLOCK_BOOTTIME) if only_new else 0
    commands: dict[int, str] = {}
    parents: dict[int, int] = {}

    def scan() -> None:
        for pid in set(table.tree(root, parents)) - commands.keys():
            # A fork has its parent's watch. Of a parent that has just ended, the command is empty.
            may_be_fork = table.command(parents.get(pid, 0)) in (command := table.command(pid), "")
            if not may_be_fork and table.start_time(pid) >= since and b"libtorch_python" in table.read(pid, "maps"):
                commands[pid] = command

    with repeating(scan):
        yield commands
