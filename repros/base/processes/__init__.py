"""The one way to start, signal and end a process, with the standard library alone.

`start` and `kill_group` are for a program that the caller talks to, and `run` for one that runs to its end.
"""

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
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from repros.base import files, interpreters
from repros.base.processes import signals, table

OUTPUT_LIMIT = 16 * files.MIB
_GRACE_SECONDS = 10
_CLEANERS = "multiprocessing.resource_tracker", "torch_shm_manager"
_CLEANING_SECONDS = 2
_MARK = "REPROS_PROBE"
_POLL_SECONDS = 0.2  # a signal that lands just before a blocking call is only handled after it
_WATCHDOG = 'trap "" HUP INT QUIT TERM USR1 USR2; read -r pid; read -r _ || exec "$@" $pid'


def start(
    arguments: Sequence[str | Path],
    variables: Mapping[str, str],
    output: int | IO[bytes],
    *,
    folder: Path | None = None,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Start a program with no input and no terminal, as the leader of a new group. Both its streams go to `output`."""
    return subprocess.Popen(
        arguments,
        env=variables,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        pass_fds=pass_fds,
        start_new_session=True,
    )


def kill_group(leader: int) -> None:
    """Kill what is left of a process group. A descendant that leads a group of its own lives on."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _wait_until_gone(pids: Collection[int], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(table.command, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _family(name: str, value: str, *roots: int) -> set[int]:
    """`roots` and those that have the variable, with their descendants.

    The variable finds a process that has lost its parent, or was interrupted as it started.
    """
    parents: dict[int, int] = {}
    return {pid for root in (*roots, *table.with_variable(name, value)) for pid in table.tree(root, parents)}


def _kill_all(name: str, value: str, *roots: int) -> None:
    for pid in _family(name, value, *roots):
        kill_group(pid)
        _send([pid], signal.SIGKILL)


def is_cleaner(pid: int) -> bool:
    """Whether it frees a job's shared memory once the job has ended, and then ends too."""
    return any(each in table.command(pid) for each in _CLEANERS)


def kill_quietly(name: str, value: str, *roots: int) -> None:
    """Kill that family. All are stopped first, so that none sees another die, and reports that or starts it again."""
    seen: set[int] = set()
    while new := _family(name, value, *roots) - seen:
        _send((pid for pid in new if not is_cleaner(pid)), signal.SIGSTOP)
        seen |= new
    # Children go first: the kernel wakes a stopped group whose parent has died.
    _send(sorted((pid for pid in seen if not is_cleaner(pid)), key=table.start_time, reverse=True), signal.SIGKILL)
    _wait_until_gone(seen, _CLEANING_SECONDS)
    _send(filter(table.command, seen), signal.SIGKILL)


def signal_orphans(name: str, value: str, number: int) -> None:
    """Signal those of that family whose parent has gone, and let them clean up for a while."""
    family = _family(name, value)
    _send([pid for pid in family if table.parent(pid) not in family], number)
    _wait_until_gone(family, _GRACE_SECONDS)


@contextlib.contextmanager
def watchdog(name: str, value: str) -> Iterator[Callable[[int], object]]:
    """If this process is killed inside the block, so is every process that has this environment variable.

    A shell waits for its pipe to close, and then runs `main`. Yields a function that names one more pid to kill.
    """
    command = ["/bin/sh", "-c", _WATCHDOG, "watchdog", *interpreters.command(sys.executable, __name__), name, value]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    ) as shell:
        try:
            pipe = shell.stdin
            assert pipe is not None
            yield lambda pid: os.write(pipe.fileno(), f"{pid}\n".encode())
        finally:
            shell.kill()


def main() -> None:
    name, value, *pids = sys.argv[1:]
    _kill_all(name, value, *map(int, pids))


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

    def read(self, seconds: float) -> bool:
        """Whether anything came within `seconds`."""
        if not (self.is_open and select.select([self._pipe], [], [], seconds)[0]):
            return False
        chunk = os.read(self._pipe, files.MIB)
        self.is_open = bool(chunk)
        self._copy(chunk)
        self.end += chunk
        del self.end[:-OUTPUT_LIMIT]
        return self.is_open


def _wait(pid: int, output: _Output, timeout: float, stop: threading.Event | None) -> int | None:
    """Not Popen's timed wait: Ctrl-C can leave its lock held, and the next wait then never returns."""
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0 and not (stop and stop.is_set()):
        output.read(min(left, _POLL_SECONDS))
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            return os.waitstatus_to_exitcode(status)
        if not output.is_open:
            time.sleep(0.005)
    return None


def _pass_on(
    interruption: KeyboardInterrupt | SystemExit, pid: int, output: _Output, ask_sentinel: Callable[[], bytes]
) -> None:
    """Send the program our signal, unless that went to every process, and let it clean up for a while."""
    code = interruption.code if isinstance(interruption, SystemExit) else 128 + signal.SIGINT
    number = next((each for each in (signal.SIGINT, signal.SIGHUP) if code == 128 + each), signal.SIGTERM)
    time.sleep(signals.SAME_SIGNAL_SECONDS)
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(OSError):  # it has ended already
        if number not in ask_sentinel():
            os.killpg(pid, number)
        _wait(pid, output, _GRACE_SECONDS, None)
        while output.is_open and time.monotonic() < deadline:  # a shell ends before its children do
            output.read(_POLL_SECONDS)


def run(
    arguments: Sequence[str | Path],
    variables: Mapping[str, str],
    timeout: float,
    *,
    copy: Callable[[bytes], object] = lambda _: None,
    folder: Path | None = None,
    stop: threading.Event | None = None,
) -> Finished:
    """Run a program under a time limit, and leave none of its processes behind, even if this one is killed.

    `copy` gets all of the output as it comes. Setting `stop` ends the program at once.
    """
    mark, process = uuid.uuid4().hex, None
    with contextlib.ExitStack() as stack, watchdog(_MARK, mark) as add_pid:
        ask_sentinel = stack.enter_context(signals.sentinel(list(map(str, arguments[1:])), has_own_session=True))
        try:
            process = start(arguments, {**variables, _MARK: mark}, subprocess.PIPE, folder=folder)
            stack.enter_context(process)  # it closes the pipe, and waits
            assert process.stdout is not None
            output = _Output(process.stdout.fileno(), copy)
            add_pid(process.pid)
            try:
                code = _wait(process.pid, output, timeout, stop)
            except (KeyboardInterrupt, SystemExit) as interruption:
                _pass_on(interruption, process.pid, output, ask_sentinel)
                raise
        finally:
            _kill_all(_MARK, mark, *([process.pid] if process else []))
        deadline = time.monotonic() + 5  # a process that could not be found may never stop printing
        while output.read(0) and time.monotonic() < deadline:
            pass
    return Finished(process.pid, code, output.end.decode(errors="replace"))
