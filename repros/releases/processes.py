"""Run a program under a time limit, and leave none of its processes behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

_MARK = "REPROS_PROBE"


def _end_all(process: psutil.Popen, mark: str) -> None:
    """torchrun's ranks leave the process group, so descendants are also found by what they inherited."""
    doomed = []
    with contextlib.suppress(psutil.Error):
        doomed = process.children(recursive=True) if process.returncode is None else []
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    marked = (each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == mark)
    for each in (*doomed, *marked):
        with contextlib.suppress(psutil.Error):
            each.kill()
    process.wait()


def run(
    arguments: Sequence[str], variables: Mapping[str, str], timeout: float, *, stdout: IO[bytes], stderr: IO[bytes]
) -> int | None:
    """The exit code, or None after a time-out."""
    mark = uuid.uuid4().hex
    # Not subprocess's own timed wait: Ctrl-C can leave its lock held, and the next wait then never returns.
    process = psutil.Popen(
        arguments,
        env={**variables, _MARK: mark},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    try:
        code = process.wait(timeout)
        assert code is not None, "the exit code was lost, as SIGCHLD is ignored"
        return int(code)
    except psutil.TimeoutExpired:
        return None
    finally:
        _end_all(process, mark)
