"""A job's processes as /proc shows them. Not through psutil: `explain` runs where only torch is installed."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from repros.watch.job.startup import VARIABLE

TURN_SECONDS = 0.5


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # it has ended, or is another user's
        return b""


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _family(root: int) -> dict[int, int]:
    """`root` and its descendants, each with its parent."""
    children = defaultdict(list)
    for pid in _pids():
        if fields := _read(pid, "stat").rpartition(b")")[2].split():
            children[int(fields[1])].append(pid)
    family, pending = {root: os.getpid()}, [root]
    for parent in pending:
        family |= dict.fromkeys(children[parent], parent)
        pending += children[parent]
    return family


def _started(pid: int) -> float:
    """In seconds from boot, rounded up."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return (int(fields[19]) + 1) / os.sysconf("SC_CLK_TCK") if fields else 0


class Census:
    """Which of a job's processes have loaded torch, so that one that escaped the watch does not pass for clean."""

    def __init__(self, root: int, only_new: bool = False) -> None:
        self._root, self._since = root, time.clock_gettime(time.CLOCK_BOOTTIME) if only_new else 0
        self.with_torch: dict[int, str] = {}  # with each one's command

    def take(self) -> None:
        for pid, parent in _family(self._root).items():
            command = _read(pid, "cmdline")
            is_fork = command == _read(parent, "cmdline")  # which has its parent's watch
            if pid in self.with_torch or is_fork or _started(pid) < self._since:
                continue
            if b"libtorch_python" in _read(pid, "maps"):
                self.with_torch[pid] = command.replace(b"\0", b" ").decode(errors="replace").strip()

    @contextlib.contextmanager
    def taken(self, each_turn: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Again and again, on a thread of its own."""
        is_over = threading.Event()

        def look_round() -> None:
            while not is_over.wait(TURN_SECONDS):
                self.take()
                each_turn()

        looking = threading.Thread(target=look_round, daemon=True)
        looking.start()
        try:
            yield
        finally:
            is_over.set()
            looking.join()


def main() -> None:
    """Kill a job whose supervisor was killed. The variable finds those that have lost their parent."""
    setting, *roots = sys.argv[1:]
    marked = [pid for pid in _pids() if f"{VARIABLE}={setting}".encode() in _read(pid, "environ").split(b"\0")]
    for pid in {*marked, *(pid for root in roots for pid in _family(int(root)))}:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
