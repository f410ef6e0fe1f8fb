"""Run the same trials, or the same command, on many torch releases."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import repros
from repros import catalog, files
from repros.catalog.trial import Trial
from repros.errors import NoAnswer, WrongCall
from repros.harness.case import Package
from repros.harness.setups import PLAIN
from repros.releases.command import Command
from repros.releases.environments import Environment, Environments, digest
from repros.releases.index import Release
from repros.releases.index_settings import redacted
from repros.report import result_file
from repros.results import Batch, Result
from repros.suite import Suite, by_group

UNFINISHED = "the run stopped before it finished this release. Run the same command again to resume."


def needs_of(trials: Sequence[Trial]) -> set[Package]:
    return {package for trial in trials for package in trial.variant.needs}


def label(environments: Environments, release: Release) -> str:
    return redacted(" ".join([str(release.version), *environments.options.named]))


def rerun_prefix(environments: Environments, release: Release) -> str:
    return shlex.join(["repros", "matrix", "--torch", str(release.version), *environments.options.arguments()])


def suite_in(environment: Environment, timeout: float, processes: str, rerun: str = "") -> Suite:
    device, python, variables = environment.device, environment.executable, environment.variables
    return Suite(device, timeout=timeout, processes=processes, python=python, variables=variables, rerun=rerun)


def _edit_times(named: Iterable[Path], folders: Iterable[Path]) -> list[int]:
    """Of `named`, and of the modules that it may import. A deeper search could wander into a data set."""
    nearby = (path for folder in folders for pattern in ("*.py", "*/*.py") for path in folder.glob(pattern))
    return [path.stat().st_mtime_ns for path in sorted({*named, *nearby}) if os.path.isfile(path)]


@dataclass(frozen=True)
class Matrix:
    environments: Environments
    subject: Sequence[Trial] | Command
    timeout: float
    on_progress: Callable[[Batch], None] = lambda _: None
    resume: bool = True
    processes: str = "auto"

    def _identity(self) -> list[object]:
        """All that results depend on besides the environment, so that a changed subject is not resumed."""
        if isinstance(self.subject, Command):
            named = [Path(word) for word in self.subject.arguments if os.path.isfile(word)]
            return [Path.cwd(), self.subject, _edit_times(named, {Path.cwd(), *(path.parent for path in named)})]
        trials = [(trial.id, trial.setup, digest(catalog.read(trial.path).source.text)) for trial in self.subject]
        return [trials, self.processes, _edit_times([], {trial.path.parent for trial in self.subject})]

    def _run_trials(
        self, trials: Sequence[Trial], environment: Environment, release: Release, batch: Batch
    ) -> Iterator[Result]:
        with suite_in(environment, self.timeout, self.processes, rerun_prefix(self.environments, release)) as suite:
            batch.packages, batch.device_name = suite.machine.packages, suite.machine.device_name
            done = {result.name for result in batch.results}
            yield from (suite.run(trial) for trial in by_group(trials) if trial.name not in done)
        order = [trial.name for trial in trials]
        batch.results.sort(key=lambda result: order.index(result.name))

    def _run_command(self, command: Command, environment: Environment, release: Release) -> Iterator[Result]:
        name = shlex.join(command.arguments)
        log = self.environments.cache.folder("logs") / f"matrix-{digest(name, time.time_ns())}-{release.version}.log"
        start = time.perf_counter()
        reading = command.read(environment, log)
        if reading.state is None:
            raise NoAnswer(f"the command {reading.detail}. Its output is in {log}")
        if reading.warning:
            outcome, detail = "error", reading.warning
        else:
            outcome, detail = "reproduced" if reading.failed else "clean", reading.detail
        match = ["--match", command.match.pattern] if command.match else []
        flags = shlex.join(["--device", environment.device, *match])
        rerun = f"{rerun_prefix(self.environments, release)} {flags} -- {name}"
        seconds = round(time.perf_counter() - start, 3)
        output = files.tail(log, 2000) if reading.failed else ""
        yield Result(
            name, "reported", "failure", PLAIN, outcome, "clean", detail, seconds, traceback=output, rerun=rerun
        )

    def _fill(self, release: Release, batch: Batch) -> Path:
        """Complete `batch`, carrying on from any saved progress, and return where that is kept."""
        environments, subject = self.environments, self.subject
        recipe = environments.recipe(release, () if isinstance(subject, Command) else needs_of(subject))
        key = digest(repros.__version__, environments.key(recipe), environments.device, self._identity())
        progress = environments.cache.folder("progress") / f"{key}.json"
        if not self.resume:
            progress.unlink(missing_ok=True)
        with contextlib.suppress(WrongCall):  # none saved
            vars(batch).update(vars(result_file.load(progress)[0]))
            batch.results = [result for result in batch.results if not result.unanswered]
            environments.on_status(f"resuming {release} from an interrupted run; --fresh starts again")
        if len(batch.results) < (1 if isinstance(subject, Command) else len(subject)):
            with environments.open(recipe) as environment:
                batch.packages, batch.python = environment.builds, environment.python
                environments.on_status(f"running on {release}")
                for result in (
                    self._run_command(subject, environment, release)
                    if isinstance(subject, Command)
                    else self._run_trials(subject, environment, release, batch)
                ):
                    batch.results.append(result if result.surprise else replace(result, traceback=""))
                    result_file.save(progress, [batch])
                    self.on_progress(batch)
        return progress

    def blank(self, release: Release) -> Batch:
        name, device = label(self.environments, release), self.environments.device.type
        return Batch({"torch": str(release.version)}, "", device, untested=UNFINISHED, label=name)

    def run(self, releases: Sequence[Release], batches: Sequence[Batch]) -> None:
        """Fill in `batches`, one `blank` per release, so that the caller has them even if this is interrupted."""
        saved = []
        for release, batch in zip(releases, batches, strict=True):
            try:
                saved.append(self._fill(release, batch))
                batch.conclude()
            except NoAnswer as error:
                batch.untested = str(error)
            self.on_progress(batch)
        for progress in saved:  # a finished run is history: the next one measures again
            progress.unlink(missing_ok=True)
