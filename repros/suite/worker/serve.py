"""Import torch once, and answer requests in JSON over a socket. This process forks, so it never touches CUDA."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

gc.disable()  # before torch: collecting during its import finds little, and takes a fifth of the time

import torch

from repros import compat
from repros.explainer import detectors
from repros.harness.setups import Setup
from repros.suite import catalog
from repros.suite.catalog.trial import Trial
from repros.suite.execution.machine import Machine
from repros.suite.execution.probe import probe
from repros.suite.execution.processes import Processes, print_to
from repros.suite.execution.rank import preload
from repros.suite.execution.ranks import Ranks
from repros.suite.worker.trial import Job, run_trial

_PROBE_SECONDS = 300
_EXPLAINER = ["repros.explainer.watching", *map(detectors.module_of, detectors.KINDS)]


class _Worker:
    def __init__(self, caller: Connection, folder: str) -> None:
        self._caller, self._folder = caller, Path(folder)
        self._ranks = Ranks(self._folder, caller)

    def serve(self) -> None:
        tempfile.tempdir = str(self._folder)
        with contextlib.suppress(EOFError, ConnectionError, SystemExit):
            while True:
                request = json.loads(self._caller.recv_bytes())
                if "fork" in request:
                    self._fork(request["fork"], request["log"])
                elif "probe" in request:
                    self._reply(self._probe(request["probe"]))
                elif "preload" in request:
                    self._preload(request["preload"], request["compiles"], request["gpus"])
                else:
                    self._reply(self._run(request))
        # The caller was killed before it could do this.
        self._ranks.dismiss()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _reply(self, reply: dict[str, Any]) -> None:
        self._caller.send_bytes(json.dumps(reply).encode())

    def _probe(self, device: str) -> dict[str, Any]:
        with contextlib.closing(Processes(self._folder, self._caller)) as processes:
            processes.send([partial(probe, device)])
            (ending,) = processes.collect(_PROBE_SECONDS)
        if ending.is_lost:
            return {"refusal": f"The process that looked for a device {ending.detail}\n{ending.log}"}
        return {"refusal": ending.value} if isinstance(ending.value, str) else asdict(ending.value)

    def _preload(self, libraries: Sequence[str], compiles: bool, gpus: int, ours: Sequence[str] = ()) -> None:
        """Import here what every rank would otherwise import for itself."""
        # Some libraries ask CUDA for its devices on import, and no later fork could then use one.
        if gpus:
            with compat.gpu_count_known(gpus):
                preload([*compat.lazy_modules(), *ours])
        elif preload([*compat.lazy_modules(), *ours, *libraries, *(compat.compiler_modules() if compiles else ())]):
            self._ranks.dismiss()  # with no CUDA context to lose, a new fork is cheaper than the import

    def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        path = Path(request["path"])
        case = catalog.parse(path, request["text"]).case
        trial = Trial(path, case, case.variant(request["variant"]), Setup(**request["setup"]))
        machine = Machine(**request["machine"])
        job = Job(trial, request["text"], machine, request["slot"], request["timeout"], request["explain"])
        self._preload(trial.libraries, trial.setup.compile != "none", machine.gpus, _EXPLAINER if job.explain else [])
        return asdict(run_trial(job, self._ranks, request["processes"]))

    def _fork(self, folder: str, log: str) -> None:
        """Become two workers. The new one answers on the connection that follows the request."""
        self._ranks.dismiss()
        with Connection(reduction.recv_handle(self._caller)) as connection:
            if os.fork():
                return
            try:
                os.setsid()
                self._caller.close()
                print_to(log)
                worker = _Worker(connection, folder)
                worker._reply({"pid": os.getpid()})
                worker.serve()
            except Exception:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)  # never back into the first worker's loop


def main() -> None:
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    _Worker(Connection(int(sys.argv[1])), sys.argv[2]).serve()
