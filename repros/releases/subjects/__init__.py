"""What `matrix` and `bisect` run on each release."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repros.harness.case import Package
from repros.releases.environments.environment import Environment
from repros.suite.results import Batch, Result


@dataclass(frozen=True)
class Behaviour:
    """What a subject did in one run. Those with the same `kind` count as the same."""

    kind: str | None  # None: untestable
    detail: str
    warning: str = ""
    is_failure: bool = False  # two kinds of failure at the two ends leave it open which the user is after
    timed_out: bool = False
    last_words: str = ""
    findings: list[dict[str, Any]] = field(default_factory=list)


class Subject(abc.ABC):
    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def identity(self) -> object:
        """Whose `repr` changes with all that was asked for, so that another subject's results are not resumed."""

    @property
    @abc.abstractmethod
    def paths(self) -> Collection[Path]:
        """The files and folders that it names. What lies beside them may be its input too."""

    @property
    def needs(self) -> Collection[Package]:
        return ()

    @property
    def result_count(self) -> int:
        return 1

    @abc.abstractmethod
    def oldest(self, package: str) -> str | None:
        """The first release of `package` that it supports."""

    @abc.abstractmethod
    def arguments(self, device: str) -> str:
        """What to type, after every other option, to name it again."""

    @abc.abstractmethod
    def read(self, environment: Environment, log: Path) -> Behaviour:
        """Run it once for a bisection. Raises `NoAnswer` for trouble that is not the subject's."""

    @abc.abstractmethod
    def results(self, environment: Environment, batch: Batch, log: Path, rerun: str) -> Iterator[Result]:
        """Run it for a matrix, less what `batch` holds already. `rerun` starts the command that repeats a result."""
