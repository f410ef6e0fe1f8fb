"""Run a program under a time limit, and leave none of its processes behind, even if this one is killed."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from repros.base import files, interpreters, watchdog

_MARK = "REPROS_PROBE"
_TURN_SECONDS = 0.2  # a signal that lands just before a blocking call is only handled after it
OUTPUT_LIMIT = 16 * files.MIB


@dataclass(frozen=True)
class Finished:
    pid: int
    code: int | None  # None: it outlasted its time, or was stopped
    output: str  # the end of both streams


class _Output:
    """A pipe and not a file, so that a full disk can never make the program's own `print` fail."""

    def __init__(self, pipe: int, copy: Callable[[bytes], object]) -> None:
        self._pipe, self._copy = pipe, copy
        self.is_open, self.end = True, bytearray()

    def take(self, seconds: float) -> bool:
        """Whether anything came within `seconds`."""
        if not (self.is_open and select.select([self._pipe], [], [], seconds)[0]):
            return False
        chunk = os.read(self._pipe, files.MIB)
        self.is_open = bool(chunk)
        self._copy(chunk)
        self.end += chunk
        del self.end[:-OUTPUT_LIMIT]
        return self.is_open


def _wait(process: psutil.Popen, output: _Output, timeout: float, stop: threading.Event | None) -> int | None:
    """Not subprocess's timed wait: Ctrl-C can leave its lock held, and the next wait then never returns."""
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0 and not (stop and stop.is_set()):
        turn = min(left, _TURN_SECONDS)
        output.take(turn)
        with contextlib.suppress(psutil.TimeoutExpired):
            code = process.wait(0 if output.is_open else turn)
            assert code is not None, "the exit code was lost, as SIGCHLD is ignored"
            return int(code)
    return None


def _kill_family(process: psutil.Process) -> None:
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = process.children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for each in (process, *descendants):
        with contextlib.suppress(psutil.Error):
            each.kill()


def _kill_marked(mark: str) -> None:
    """The mark finds torchrun's ranks, which leave the group, and a program interrupted as it started."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARK) == mark:
            _kill_family(process)


@contextlib.contextmanager
def _watchdog(mark: str) -> Iterator[Callable[[int], object]]:
    with watchdog.guarding([*interpreters.command(sys.executable, __name__), mark]) as tell:
        try:
            yield tell
        finally:
            _kill_marked(mark)


def run(
    arguments: Sequence[str | Path],
    variables: Mapping[str, str],
    timeout: float,
    *,
    copy: Callable[[bytes], object] = lambda _: None,
    folder: Path | None = None,
    stop: threading.Event | None = None,
) -> Finished:
    """`copy` gets all of the output as it comes. Setting `stop` ends the program at once."""
    mark = uuid.uuid4().hex
    with _watchdog(mark) as tell_watchdog:
        process = psutil.Popen(
            arguments,
            env={**variables, _MARK: mark},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with process.stdout as pipe:
            output = _Output(pipe.fileno(), copy)
            try:
                tell_watchdog(process.pid)
                code = _wait(process, output, timeout, stop)
            finally:
                _kill_family(process)
                process.wait()
            deadline = time.monotonic() + 5  # a process that left the family may never stop printing
            while output.take(0) and time.monotonic() < deadline:
                pass
    return Finished(process.pid, code, output.end.decode(errors="replace"))


def main() -> None:
    mark, *pids = sys.argv[1:]
    for pid in pids:  # it may have dropped its variables, and the mark with them
        with contextlib.suppress(psutil.Error):
            _kill_family(psutil.Process(int(pid)))
    _kill_marked(mark)
