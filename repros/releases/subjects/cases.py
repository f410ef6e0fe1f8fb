"""Trials of cases, as the subject of a matrix or a bisection."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repros.base.errors import NoAnswer, WrongCall
from repros.base.versions import OLDEST_TORCH, release
from repros.harness.case import Package
from repros.releases.environments.environment import Environment
from repros.releases.subjects import Behaviour, Subject
from repros.releases.subjects.failure import first_words
from repros.suite import catalog
from repros.suite.catalog.trial import Trial
from repros.suite.choices import DEFAULT_TIMEOUT
from repros.suite.results import Batch, Result
from repros.suite.runner import Suite, by_group


@dataclass
class Cases(Subject):
    trials: Sequence[Trial]
    timeout: float = DEFAULT_TIMEOUT
    processes: str = "auto"

    @property
    def name(self) -> str:
        return self.trials[0].name

    @property
    def identity(self) -> object:
        return [(str(trial.path), trial.id, trial.setup) for trial in self.trials], self.processes, self.timeout

    @property
    def paths(self) -> set[Path]:
        return {trial.path for trial in self.trials}

    @property
    def needs(self) -> set[Package]:
        return {package for trial in self.trials for package in trial.variant.needs}

    @property
    def result_count(self) -> int:
        return len(self.trials)

    def oldest(self, package: str) -> str | None:
        bounds = [need.since for need in self.needs if need.name == package]
        if package == "torch":
            bounds.append(OLDEST_TORCH)
        elif not bounds:
            case, variant = self.trials[0].case, self.trials[0].variant
            users = [each.name for each in case.variants if any(need.name == package for need in each.needs)]
            hint = f"Name a variant that does: {', '.join(users)}." if users else "Bisect a command instead."
            raise WrongCall(f"{case.name}:{variant.name} does not use {package}. {hint}")
        return max(filter(None, bounds), key=release, default=None)

    def arguments(self, device: str) -> str:
        timeout = f" --timeout {self.timeout:g}" if self.timeout != DEFAULT_TIMEOUT else ""
        return catalog.arguments_for(self.trials[0], device) + timeout

    def _suite(self, environment: Environment, processes: str, rerun: str = "") -> Suite:
        device, python, variables = environment.device, environment.executable, environment.variables
        return Suite(device, timeout=self.timeout, processes=processes, python=python, variables=variables, rerun=rerun)

    def run_once(self, environment: Environment, log: Path) -> Behaviour:
        """Judged by its outcome. The first setup that is not skipped is kept for all later releases."""
        with self._suite(environment, "fresh") as suite:
            for trial in self.trials:
                result = suite.run(trial)
                if result.unanswered:  # no reason to move on to another setup
                    raise NoAnswer(result.detail)
                if result.outcome != "skipped":
                    self.trials = [trial]
                    break
            account = f"{suite.machine}\n{result.name}: {result.outcome}\n{result.detail}\n{result.traceback}"
        log.write_text(account, encoding="utf-8", errors="backslashreplace")
        detail = f"{result.outcome}: {result.detail.partition(' Hint:')[0]}"
        if result.outcome == "error":
            warning = f"this is an error and not the case's own failure: {result.detail}"
            return Behaviour("error", detail, warning, last_words=first_words(result.detail))
        return Behaviour(None if result.outcome == "skipped" else result.outcome, detail)

    def results(self, environment: Environment, batch: Batch, log: Path, rerun: str) -> Iterator[Result]:
        with self._suite(environment, self.processes, rerun) as suite:
            batch.packages, batch.device_name = suite.machine.packages, suite.machine.device_name
            done = {result.name for result in batch.results}
            yield from (suite.run(trial) for trial in by_group(self.trials) if trial.name not in done)
        order = [trial.name for trial in self.trials]
        batch.results.sort(key=lambda result: order.index(result.name))
