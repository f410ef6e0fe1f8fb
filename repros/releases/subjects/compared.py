"""A command's numbers, which `compare` sets beside those of another release."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from repros.base.errors import NoAnswer
from repros.base.text import count
from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN, within
from repros.compare import comparison
from repros.compare.result import Result
from repros.compare.sides import Side
from repros.releases.environments.environment import Environment
from repros.releases.inside import exit_recorder
from repros.releases.subjects import Behaviour
from repros.releases.subjects.command import Command
from repros.watch.job import startup


def can_compare(torch: str) -> bool:
    return within(torch, since=OLDEST_TORCH_TO_EXPLAIN)


def side_in(
    environment: Environment, label: str, command: Command, folder: Path, on_status: Callable[[str], object]
) -> Side:
    variables = environment.variables | {exit_recorder.STARTUP: startup.ADD_BOOT, exit_recorder.RECORDS: os.devnull}
    words = [command.program_in(environment), *command.words[1:]]
    return Side(label, words, variables, folder, command.steps, command.timeout, on_status, str(environment.executable))


@dataclass(frozen=True, kw_only=True)
class Compared(Command):
    """Each release behaves as the first difference between it and `old`, whose environment the caller keeps open."""

    package: str
    old: Side
    _seen: dict[str, tuple[Side, Result]] = field(default_factory=dict)  # by each side's label

    def result_in(self, environment: Environment) -> Result:
        """A release that has been compared need only give the same numbers again."""
        label = f"{self.package} {environment.builds.get(self.package, '').partition('+')[0]}"
        side = side_in(environment, label, self, self.old.folder, self.old.on_status)
        earlier, result = self._seen.get(label) or (self.old, Result("same", [label], self.steps))
        if label not in (self.old.label, *self._seen) or not comparison.agree(earlier, side):
            result = comparison.compare(self.old, side)
        self._seen[label] = side, result
        return result

    def run_once(self, environment: Environment, log: Path) -> Behaviour:
        result = self.result_in(environment)
        log.write_text(f"{result}\n", encoding="utf-8", errors="backslashreplace")
        if result.status == "error":
            raise NoAnswer(result.headline())
        if (difference := result.difference) is None:
            return Behaviour("agrees", f"passed, and agrees with {self.old.label} in {count(result.steps, 'step')}")
        lines = [(each["file"], each["line"]) for each in difference.places[:1]]
        detail = f"passed, and parts from {self.old.label} {difference.brief()}"
        return Behaviour(f"{difference.when} {lines}", detail, difference=asdict(difference))
