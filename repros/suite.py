"""Get verdicts from a worker, in this environment or another. This side never imports torch."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from repros import files, interpreters
from repros.catalog import arguments_for
from repros.catalog.trial import Trial
from repros.errors import NoAnswer
from repros.execution.machine import Machine
from repros.results import Result

DEFAULT_TIMEOUT = 120.0
_IMPORT_SECONDS = 600.0  # a first import compiles torch, perhaps from a network disk
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_WORKER_VARIABLES = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


class _Worker:
    def __init__(self, python: str | Path, variables: Mapping[str, str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="repros-"))
        self.connection, theirs = Pipe()
        with theirs, (self.folder / "worker.log").open("wb") as log:
            self.process = subprocess.Popen(
                [*interpreters.command(python, "repros.worker.serve"), str(theirs.fileno()), str(self.folder)],
                env={**variables, **_WORKER_VARIABLES},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # one group, so that one signal ends every rank
            )

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        try:
            self.connection.send_bytes(json.dumps(request).encode())
            if self.connection.poll(seconds):
                reply: dict[str, Any] = json.loads(self.connection.recv_bytes())
                return reply
            how = f"did not answer in {seconds:g} s"
        except (EOFError, OSError):
            how = "stopped"
        log = files.tail(self.folder / "worker.log", 2000).strip()
        raise NoAnswer(f"The process that imports torch {how}. Check that `import torch` works there.\n{log}")

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Suite:
    """Runs trials on one device. `slot` spreads parallel suites over the GPUs."""

    def __init__(
        self,
        device: str = "auto",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        slot: int = 0,
        python: str | Path = sys.executable,
        variables: Mapping[str, str] = os.environ,
        machine: Machine | None = None,
        rerun: str = "repros run",
    ) -> None:
        self._device, self._timeout, self._slot = device, timeout, slot
        self._python, self._variables = python, variables
        self._worker: _Worker | None = None
        self._machine, self._rerun = machine, rerun

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        self._worker = self._worker or _Worker(self._python, self._variables)
        try:
            return self._worker.ask(request, seconds + _IMPORT_SECONDS)
        except BaseException:
            self.close()  # its answer to this request must not be taken for the next one's
            raise

    @property
    def machine(self) -> Machine:
        if self._machine is None:
            reply = self._ask({"probe": self._device}, 0)
            if "refusal" in reply:
                raise NoAnswer(reply["refusal"])
            self._machine = Machine(**reply)
        return self._machine

    def run(self, trial: Trial, *, explain: bool = False) -> Result:
        machine, variant = self.machine, trial.variant
        job = {"path": str(trial.path), "variant": variant.name, "setup": asdict(trial.setup)}
        options = {"machine": asdict(machine), "slot": self._slot, "timeout": self._timeout, "explain": explain}
        try:
            result = Result(**{**self._ask(job | options, self._timeout), "setup": trial.setup})
        except NoAnswer as error:
            expected = (
                "reproduced" if variant.expected_failure(trial.setup, machine.device, machine.packages) else "clean"
            )
            result = Result(trial.case.name, variant.name, variant.role, trial.setup, "error", expected, str(error))
        return replace(result, rerun=f"{self._rerun} {arguments_for(trial, machine.device)}")

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def __enter__(self) -> Suite:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
