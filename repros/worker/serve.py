"""The process that imports torch once and forks every rank. It never touches CUDA itself.

It may run in another release's environment, so it talks to `repros.suite` in JSON over a socket.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

gc.disable()  # before torch: collecting during its import finds little, and takes a fifth of the time

import torch

from repros import catalog, explain
from repros.catalog.trial import Trial
from repros.execution.forks import Lost, run_forked
from repros.execution.machine import Machine
from repros.execution.probe import probe
from repros.harness.setups import Setup
from repros.worker.rank import Observer
from repros.worker.trial import run_trial

_PROBE_SECONDS = 300


@contextlib.contextmanager
def _explained() -> Iterator[list[dict[str, Any]]]:
    with explain(quiet=True) as explanation:
        yield explanation.findings


def _observer(explaining: bool) -> Observer:
    if not explaining:
        return lambda: contextlib.nullcontext([])
    importlib.import_module("repros.explainer.watch")  # once, and not in each rank
    return _explained


def _probe(device: str, caller: Connection) -> dict[str, Any]:
    try:
        (found,) = run_forked([partial(probe, device)], Path(tempfile.gettempdir()), _PROBE_SECONDS, caller=caller)
    except Lost as lost:
        found = f"torch crashed while looking for a device: {lost}\n{lost.log}"
    return {"refusal": found} if isinstance(found, str) else asdict(found)


def _run(job: dict[str, Any], caller: Connection) -> dict[str, Any]:
    path = Path(job["path"])
    case = catalog.read(path).case
    trial = Trial(path, case, case.variant(job["variant"]), Setup(**job["setup"]))
    observe = _observer(job["explain"])
    machine = Machine(**job["machine"])
    return asdict(run_trial(trial, machine, slot=job["slot"], timeout=job["timeout"], observe=observe, caller=caller))


def main() -> None:
    caller, tempfile.tempdir = Connection(int(sys.argv[1])), sys.argv[2]
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    with contextlib.suppress(EOFError, ConnectionError, SystemExit):
        while True:
            request = json.loads(caller.recv_bytes())
            gc.freeze()  # or each rank's collector, which is on, would copy every page of torch's objects
            reply = _probe(request["probe"], caller) if "probe" in request else _run(request, caller)
            caller.send_bytes(json.dumps(reply).encode())
    shutil.rmtree(sys.argv[2], ignore_errors=True)  # the caller was killed before it could
