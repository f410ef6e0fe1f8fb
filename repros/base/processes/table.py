"""Running processes, as /proc shows them. Not through psutil: `explain` runs where only torch is installed."""

from __future__ import annotations

import glob
import os
from collections import defaultdict
from pathlib import Path

_PARENT, _START_TIME = 1, 19  # in /proc/PID/stat, counted from the end of the program's name


def read(pid: int, name: str) -> bytes:
    """/proc/PID/NAME. It is empty if the process has ended, or is another user's."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _pids() -> list[int]:
    return [int(name) for name in glob.glob("[0-9]*", root_dir="/proc")]


def _stat(pid: int, field: int) -> int:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[field]) if fields else 0


def parent(pid: int) -> int:
    return _stat(pid, _PARENT)


def start_time(pid: int) -> float:
    """In seconds from boot, rounded up."""
    return (_stat(pid, _START_TIME) + 1) / os.sysconf("SC_CLK_TCK")


def tree(root: int) -> list[int]:
    """`root` and its descendants."""
    children = defaultdict(list)
    for pid in _pids():
        children[parent(pid)].append(pid)
    found = [root]
    for pid in found:
        found += children.pop(pid, [])
    return found


def with_variable(name: str, value: str) -> list[int]:
    """The processes that had it in their environment when they started."""
    entry = os.fsencode(f"{name}={value}")
    return [pid for pid in _pids() if entry in read(pid, "environ").split(b"\0")]
