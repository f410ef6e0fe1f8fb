"""Run a program under a time limit, and leave none of its processes behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

import psutil

_MARK = "REPROS_PROBE"
_TURN_SECONDS = 0.2  # a signal that lands just before a blocking call is only handled after it


def _wait(process: psutil.Popen, timeout: float) -> int | None:
    """Not subprocess's timed wait: Ctrl-C can leave its lock held, and the next wait then never returns."""
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(psutil.TimeoutExpired):
            code = process.wait(min(left, _TURN_SECONDS))
            assert code is not None, "the exit code was lost, as SIGCHLD is ignored"
            return int(code)
    return None


def _kill(processes: Iterable[psutil.Process]) -> None:
    for each in processes:
        with contextlib.suppress(psutil.Error):
            each.kill()


def _end(process: psutil.Popen) -> None:
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = process.children(recursive=True) if process.returncode is None else []
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    _kill(descendants)
    process.wait()


def run(
    arguments: Sequence[str], variables: Mapping[str, str], timeout: float, *, stdout: IO[bytes], stderr: IO[bytes]
) -> int | None:
    """The exit code, or None after a time-out."""
    mark, process = uuid.uuid4().hex, None
    try:
        process = psutil.Popen(
            arguments,
            env={**variables, _MARK: mark},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        return _wait(process, timeout)
    finally:
        if process is not None:
            _end(process)
        # The mark finds torchrun's ranks, which leave the group, and a program interrupted as it started.
        _kill(each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == mark)
