"""What `matrix` and `bisect` run on each release."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from repros.harness.case import Package
from repros.releases.environments.environment import Environment
from repros.suite.results import Batch, Result


@dataclass(frozen=True)
class Behaviour:
    """What a subject did in one run. Those with the same `kind` count as the same."""

    kind: str | None  # None: untestable
    detail: str
    warning: str = ""
    is_failure: bool = False  # if both ends fail, in different ways, a bisection cannot tell which is meant
    timed_out: bool = False
    last_words: str = ""  # a difference in these gives a warning, and no other verdict
    findings: list[dict[str, Any]] = field(default_factory=list)
    difference: dict[str, Any] | None = None  # where its numbers part from the old end's


class Subject(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> object:
        """Its `repr` differs between subjects, so that a matrix resumes only its own results."""

    @property
    def paths(self) -> Collection[Path]:
        """The files and folders that it names. Files in the same folders may be its inputs too."""

    @property
    def needs(self) -> Collection[Package]:
        return ()

    @property
    def result_count(self) -> int:
        return 1

    @property
    def confirmations(self) -> int:
        """More runs of each side of a boundary. A coin then passes for one at most once in 2 * 4 ** this tries."""
        return 4

    def oldest(self, package: str) -> str | None:
        """The first release of `package` that it supports."""

    def arguments(self, device: str) -> str:
        """What to type, after every other option, to name it again."""

    def matrix_arguments(self, device: str) -> str | None:
        """The same for `matrix`, if that can run it."""
        return self.arguments(device)

    def run_once(self, environment: Environment, log: Path) -> Behaviour:
        """Run it once for a bisection. Raises `NoAnswer` if the machine, and not the subject, failed."""

    def results(self, environment: Environment, batch: Batch, log: Path, rerun: str) -> Iterator[Result]:
        """Run it for a matrix, skipping what `batch` holds. `rerun` starts the command that repeats a result."""
