"""Tell a process that waits from one that is slow, and find where it waits.

A slow process is running, or queueing for a core, a disk or its memory. The kernel shows that, where a clock cannot.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

SAMPLE_SECONDS = 0.05
Frames = tuple[tuple[str, int], ...]  # each file and line, the innermost first

_STATE = re.compile(r"^State:\s+(\w)", re.MULTILINE)
_SWITCHES = re.compile(r"ctxt_switches:\s+(\d+)")
_DUMP = re.compile(r"^(?:Current thread|Thread) 0x", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)


def _statuses(pid: str) -> Iterator[tuple[str, str]]:
    """The id and /proc status of each thread of a process and its descendants, such as a data loader's workers."""
    with contextlib.suppress(OSError):  # the process has gone
        for thread in Path("/proc", pid, "task").iterdir():
            with contextlib.suppress(OSError):  # the thread has gone
                yield thread.name, (thread / "status").read_text(errors="replace")
                for child in (thread / "children").read_text().split():
                    yield from _statuses(child)


class SleepMonitor:
    def __init__(self, pid: int, seconds: float) -> None:
        self._pid = pid
        self._awake: deque[list[str]] = deque(maxlen=round(seconds / SAMPLE_SECONDS))  # the threads, for each sample
        self._switches: list[str] = []

    def sample(self) -> bool:
        """Call this every SAMPLE_SECONDS. True if for `seconds` the main thread has slept, and others only polled."""
        statuses = dict(_statuses(str(self._pid)))
        main = statuses.get(str(self._pid), "")
        self._awake.append([thread for thread, each in statuses.items() if _STATE.findall(each) not in (["S"], ["Z"])])
        switches = _SWITCHES.findall(main)
        if switches != self._switches or _STATE.findall(main) != ["S"]:
            self._awake.clear()
        self._switches = switches
        times_awake = Counter(thread for threads in self._awake for thread in threads)
        return len(self._awake) == self._awake.maxlen and max(times_awake.values(), default=0) < len(self._awake) / 2


def frames_in(output: str) -> Frames:
    """The frames that `faulthandler` printed, thread after thread. It escapes what is not ASCII."""
    first = _DUMP.search(output)
    return tuple((file, int(line)) for file, line in _FRAME.findall(output, first.start())) if first else ()
