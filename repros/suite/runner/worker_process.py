"""Start a worker, talk to it, and end it."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing import reduction
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import TypeVar

from repros.base import files, interpreters, processes
from repros.base.errors import NoAnswer
from repros.base.text import last_part
from repros.suite.protocol import Fork, Request

Reply = TypeVar("Reply")
_IMPORT_SECONDS = 600.0  # a first import compiles torch, perhaps from a network disk
_EXIT_SECONDS = 5.0
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_WORKER_VARIABLES = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


class WorkerProcess:
    """A worker leads a session of its own, so that one signal ends it and every rank."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="repros-"))
        self.connection, self._worker_end = Pipe()
        self.deadline = 0.0  # for the answer to the last request
        self._log = self.folder / "worker.log"
        self._log.touch()
        self._process: subprocess.Popen[bytes] | None = None
        self._pid: int | None = None

    def start(self, python: str | Path, variables: Mapping[str, str]) -> None:
        socket = self._worker_end.fileno()
        command = [*interpreters.command(python, "repros.suite.worker.serve"), str(socket), str(self.folder)]
        with self._worker_end, self._log.open("wb") as log:
            self._process = processes.start(command, {**variables, **_WORKER_VARIABLES}, log, pass_fds=[socket])
        self._pid = self._process.pid

    def start_as_fork_of(self, other: WorkerProcess) -> None:
        """Share an idle worker's imports, and most of its memory."""
        other.send(Fork(str(self.folder), str(self._log)))
        with self._worker_end, contextlib.suppress(OSError):  # `receive` reports it
            reduction.send_handle(other.connection, self._worker_end.fileno(), other._pid)
        self.deadline = other.deadline
        self._pid = self.receive(int)

    def send(self, request: Request, seconds: float = 0) -> None:
        self.deadline = time.monotonic() + seconds + _IMPORT_SECONDS
        with contextlib.suppress(OSError):  # `receive` reports it
            self.connection.send(request)

    def receive(self, kind: type[Reply]) -> Reply:
        try:
            if self.connection.poll(max(0.0, self.deadline - time.monotonic())):
                if isinstance(reply := self.connection.recv(), kind):
                    return reply
                raise reply
            how = f"did not answer in over {_IMPORT_SECONDS:g} s"
        except (EOFError, OSError):
            how = "stopped"
        log = last_part(files.tail(self._log, files.MIB), 2000).strip()
        raise NoAnswer(f"The process that imports torch {how}. Check that `import torch` works there.\n{log}")

    def close(self) -> None:
        if self._pid is not None:
            processes.kill_group(self._pid)
            if self._process is not None:
                self._process.wait()
            else:  # a fork is not our child, but its connection closes as it dies
                self.connection.poll(_EXIT_SECONDS)
        self.connection.close()
        shutil.rmtree(self.folder, ignore_errors=True)
