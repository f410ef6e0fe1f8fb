"""Import torch once, and answer the caller's requests. This process forks, so it never touches CUDA."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

gc.disable()  # before torch: collecting during its import finds little, and takes a fifth of the time

import torch

from repros.base.errors import NoAnswer
from repros.compat import torch_since
from repros.explainer import detectors
from repros.suite import catalog
from repros.suite.catalog.trial import Trial
from repros.suite.execution.devices import probe
from repros.suite.execution.forks import Forks, print_to
from repros.suite.execution.machine import Machine
from repros.suite.execution.rank import preload
from repros.suite.execution.ranks import Ranks
from repros.suite.protocol import Fork, Preload, Probe, RunTrial
from repros.suite.results import Result
from repros.suite.worker.trial import run_trial

_PROBE_SECONDS = 300
_EXPLAINER = ["repros.watch.session", *map(detectors.module_of, detectors.KINDS)]
# torch imports this on the first optimizer, checkpoint or DDP call.
_LAZY = ["torch._dynamo"] if torch_since("2.1") else []
# Most of a first compilation's time goes to importing these. In older releases that starts a pool of processes.
_COMPILER = ["torch._inductor.lowering", "torch._inductor.pattern_matcher"] if torch_since("2.9") else []


class _Worker:
    def __init__(self, caller: Connection, folder: str) -> None:
        self._caller, self._folder = caller, Path(folder)
        self._ranks = Ranks(self._folder, caller)

    def serve(self) -> None:
        tempfile.tempdir = str(self._folder)
        with contextlib.suppress(EOFError, ConnectionError, SystemExit):
            while True:
                match request := self._caller.recv():
                    case Probe():
                        self._caller.send(self._probe(request))
                    case Preload():
                        self._preload(request)
                    case Fork():
                        self._fork(request)
                    case RunTrial():
                        self._caller.send(self._run(request))
        # The caller was killed before it could do this.
        self._ranks.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _probe(self, request: Probe) -> Machine | NoAnswer:
        with contextlib.closing(Forks(self._folder, self._caller)) as forks:
            forks.send([partial(probe, request.device)])
            (call,) = forks.collect(_PROBE_SECONDS)
        return NoAnswer(f"The search for a device {call.detail}\n{call.log}") if call.failed else call.value

    def _preload(self, request: Preload, explainer: Sequence[str] = ()) -> None:
        if request.gpus:
            # Some libraries ask CUDA for its devices on import, and no later fork could then use one. So each rank
            # imports those. The compiler of torch 2.3 asks too, wherever NVML cannot say, and gets the probe's answer.
            with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: request.gpus):
                preload([*_LAZY, *explainer])
            return
        if preload([*_LAZY, *explainer, *request.libraries, *(_COMPILER if request.compiles else ())]):
            self._ranks.close()  # with no CUDA context to lose, a new fork is cheaper than the import

    def _run(self, request: RunTrial) -> Result:
        case = catalog.parse(Path(request.path), request.text).case
        trial = Trial(Path(request.path), case, case.variant(request.variant), request.setup)
        self._preload(Preload.of([trial], request.machine.gpus), _EXPLAINER if request.explain else ())
        return run_trial(trial, request, self._ranks)

    def _fork(self, request: Fork) -> None:
        self._ranks.close()
        with Connection(reduction.recv_handle(self._caller)) as connection:
            if os.fork():
                return
            try:
                os.setsid()
                self._caller.close()
                print_to(request.log)
                connection.send(os.getpid())
                _Worker(connection, request.folder).serve()
            except Exception:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)  # never back into the first worker's loop


def main() -> None:
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    _Worker(Connection(int(sys.argv[1])), sys.argv[2]).serve()
