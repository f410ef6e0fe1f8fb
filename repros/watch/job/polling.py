"""Poll a job's processes twice a second, to notice any that has loaded torch and is not watched."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from repros.base.processes import table

_SECONDS = 0.5


@contextlib.contextmanager
def repeating(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` again and again during the block, on a thread of its own."""
    is_over = threading.Event()

    def repeat() -> None:
        while not is_over.wait(_SECONDS):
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

    def scan() -> None:
        for pid in set(table.tree(root)) - commands.keys():
            command = table.read(pid, "cmdline")
            is_fork = command == table.read(table.parent(pid), "cmdline")  # which has its parent's watch
            if not is_fork and table.start_time(pid) >= since and b"libtorch_python" in table.read(pid, "maps"):
                commands[pid] = command.replace(b"\0", b" ").decode(errors="replace").strip()

    with repeating(scan):
        yield commands
