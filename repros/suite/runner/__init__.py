"""Get verdicts from a worker, in this environment or another. This side never imports torch."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from repros.base.errors import NoAnswer
from repros.suite import catalog
from repros.suite.catalog.trial import Trial
from repros.suite.choices import DEFAULT_TIMEOUT
from repros.suite.execution.machine import Machine
from repros.suite.protocol import Preload, Probe, RunTrial
from repros.suite.results import Result
from repros.suite.runner.worker_process import WorkerProcess


def by_group(trials: Iterable[Trial]) -> list[Trial]:
    """Sorted so that kept ranks seldom change their process group. A new NCCL group costs as much as twenty trials."""
    return sorted(trials, key=lambda trial: -trial.setup.ranks)


class Suite(contextlib.AbstractContextManager["Suite"]):
    """Runs trials on one device, one at a time. `slot` spreads parallel suites over the GPUs."""

    def __init__(
        self,
        device: str = "auto",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        processes: str = "auto",
        slot: int = 0,
        python: str | Path = sys.executable,
        variables: Mapping[str, str] = os.environ,
        machine: Machine | None = None,
        rerun: str = "repros run",
    ) -> None:
        self.timeout, self.processes = timeout, processes
        self._device, self._slot = device, slot
        self._python, self._variables = python, variables
        self._worker: WorkerProcess | None = None
        self._machine, self._rerun = machine, rerun

    @contextlib.contextmanager
    def _connected(self) -> Iterator[WorkerProcess]:
        try:
            if self._worker is None:
                self._worker = WorkerProcess()
                self._worker.start(self._python, self._variables)
            yield self._worker
        except BaseException:
            self.close()  # its reply to this request must not be taken for the next one's
            raise

    @property
    def machine(self) -> Machine:
        if self._machine is None:
            with self._connected() as worker:
                worker.send(Probe(self._device))
                self._machine = worker.receive(Machine)
        return self._machine

    def preload(self, trials: Sequence[Trial]) -> None:
        """Have the worker import what `trials` need. Each later `fork` has it too."""
        request = Preload.of(trials, self.machine.gpus)
        with self._connected() as worker:
            worker.send(request)

    def fork(self, slot: int) -> Suite:
        """Another suite like this one, whose worker need not import torch again."""
        with self._connected() as worker:
            other = copy.copy(self)
            other._slot, other._worker = slot, WorkerProcess()
            with other._connected() as forked:
                forked.start_as_fork_of(worker)
        return other

    def _attempt(self, trial: Trial, explain: bool, processes: str) -> Generator[WorkerProcess, None, Result]:
        machine, variant, text = self.machine, trial.variant, catalog.read(trial.path).source.text
        request = RunTrial(
            str(trial.path), text, variant.name, trial.setup, machine, self._slot, self.timeout, explain, processes
        )
        try:
            with self._connected() as worker:
                worker.send(request, self.timeout)
                yield worker
                result = worker.receive(Result)
        except NoAnswer as error:
            fails = variant.expected_failure(trial.setup, machine.device, machine.packages)
            result = Result.of(trial, "error", "reproduced" if fails else "clean", str(error), processes=processes)
        return replace(result, rerun=f"{self._rerun} {catalog.arguments_for(trial, machine.device)}")

    def running(
        self, trial: Trial, *, explain: bool = False, processes: str | None = None
    ) -> Iterator[WorkerProcess | Result]:
        """Yields the worker before each wait for it, so that a caller can wait for several, and last the result.

        Kept ranks are believed only when they show what was expected. Otherwise fresh ones decide.
        """
        processes = processes or self.processes
        if processes == "auto":
            processes = "kept" if trial.is_built_in and not trial.variant.fresh else "fresh"
        result = yield from self._attempt(trial, explain, processes)
        if processes == "kept" and (result.surprise or result.unanswered):
            kept, result = result, (yield from self._attempt(trial, explain, "fresh"))
            if kept.outcome != result.outcome and not (kept.unanswered or result.unanswered):
                result = replace(result, leak=f"{kept.outcome} ({kept.detail})")
        yield result

    def run(self, trial: Trial, *, explain: bool = False, processes: str | None = None) -> Result:
        steps = self.running(trial, explain=explain, processes=processes)
        return next(step for step in steps if isinstance(step, Result))

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
