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


def command(pid: int) -> str:
    return read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()


def tree(root: int, parents: dict[int, int] | None = None) -> list[int]:
    """`root` and its descendants. Keeping `parents` from call to call saves reading each again."""
    parents, pids = {} if parents is None else parents, set(_pids())
    for pid in parents.keys() - pids:
        del parents[pid]
    parents.update({pid: parent(pid) for pid in pids - parents.keys()})
    children = defaultdict(list)
    for pid, its_parent in parents.items():
        children[its_parent].append(pid)
    found = [root]
    for pid in found:
        found += children.pop(pid, [])
    return found


def with_variable(name: str, value: str) -> list[int]:
    """The processes that had it in their environment when they started."""
    entry = os.fsencode(f"{name}={value}")
    return [pid for pid in _pids() if entry in read(pid, "environ").split(b"\0")]
