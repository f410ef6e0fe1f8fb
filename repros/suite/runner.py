"""Get verdicts from a worker, in this environment or another. This side never imports torch."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from repros.base.errors import NoAnswer
from repros.suite import catalog
from repros.suite.catalog.trial import Trial
from repros.suite.choices import DEFAULT_TIMEOUT
from repros.suite.execution.link import Link
from repros.suite.execution.machine import Machine
from repros.suite.results import Result


def by_group(trials: Iterable[Trial]) -> list[Trial]:
    """The order in which kept ranks change their process group least. A new NCCL group costs twenty trials."""
    return sorted(trials, key=lambda trial: -trial.setup.ranks)


class Suite:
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
        self._link: Link | None = None
        self._machine, self._rerun = machine, rerun

    @contextlib.contextmanager
    def _linked(self) -> Iterator[Link]:
        try:
            if self._link is None:
                self._link = Link()
                self._link.start(self._python, self._variables)
            yield self._link
        except BaseException:
            self.close()  # its answer to this request must not be taken for the next one's
            raise

    @property
    def machine(self) -> Machine:
        if self._machine is None:
            with self._linked() as link:
                link.send({"probe": self._device})
                reply = link.receive()
            if "refusal" in reply:
                raise NoAnswer(reply["refusal"])
            self._machine = Machine(**reply)
        return self._machine

    def preload(self, trials: Sequence[Trial]) -> None:
        """Import now what `trials` need, so that each `fork` has it."""
        libraries = sorted({library for trial in trials for library in trial.libraries})
        compiles = any(trial.setup.compile != "none" for trial in trials)
        request = {"preload": libraries, "compiles": compiles, "gpus": self.machine.gpus}
        with self._linked() as link:
            link.send(request)

    def fork(self, slot: int) -> Suite:
        """Another suite like this one, whose worker need not import torch again."""
        with self._linked() as link:
            other = copy.copy(self)
            other._slot, other._link = slot, Link()
            with other._linked() as new:
                new.start_as_fork_of(link)
        return other

    def _processes_for(self, trial: Trial, choice: str | None) -> str:
        choice = choice or self.processes
        if choice == "auto":
            return "kept" if trial.is_built_in and not trial.variant.fresh else "fresh"
        return choice

    def start(self, trial: Trial, *, explain: bool = False, processes: str | None = None) -> Link:
        """Begin what `finish` ends. The link's connection becomes readable when that need not wait."""
        self._running = trial, explain, self._processes_for(trial, processes)
        job = {"path": str(trial.path), "variant": trial.variant.name, "setup": asdict(trial.setup)}
        job["text"] = catalog.read(trial.path).source.text
        how = {"slot": self._slot, "timeout": self.timeout, "explain": explain, "processes": self._running[2]}
        request = {**job, **how, "machine": asdict(self.machine)}
        with self._linked() as link:
            link.send(request, 2 * self.timeout)  # on kept ranks, and then on fresh ones
        return link

    def finish(self) -> Result:
        (trial, explain, processes), machine = self._running, self.machine
        try:
            with self._linked() as link:
                result = Result(**{**link.receive(), "setup": trial.setup})
        except NoAnswer as error:
            variant = trial.variant
            fails = variant.expected_failure(trial.setup, machine.device, machine.packages)
            expected = "reproduced" if fails else "clean"
            result = Result(trial.case.name, variant.name, variant.role, trial.setup, "error", expected, str(error))
            result = replace(result, candidate=variant.candidate)
            if processes == "kept":
                return self.run(trial, explain=explain, processes="fresh").overruling(result)
        return replace(result, rerun=f"{self._rerun} {catalog.arguments_for(trial, machine.device)}")

    def run(self, trial: Trial, *, explain: bool = False, processes: str | None = None) -> Result:
        self.start(trial, explain=explain, processes=processes)
        return self.finish()

    def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def __enter__(self) -> Suite:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
