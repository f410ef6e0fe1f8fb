"""Compare the numbers of each release on which a command passes with those of the last one before it."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path

from repros.base.errors import NoAnswer
from repros.base.text import one_line
from repros.compare import comparison
from repros.compare.sides import Side
from repros.releases.environments import Environments
from repros.releases.environments.environment import Environment
from repros.releases.environments.indexes.release import Release
from repros.releases.subjects.command import Command
from repros.releases.subjects.compared import can_compare, side_in
from repros.suite.results import Batch, Result


class Numbers:
    def __init__(self, environments: Environments, command: Command, folder: Path) -> None:
        self._environments, self._command, self._folder = environments, command, folder
        self._last: Release | None = None
        self._sides: dict[str, Side] = {}
        self._is_of_use = True

    def passed(self, release: Release) -> None:
        self._last = release if can_compare(str(release.version)) else self._last

    def _side(self, release: Release, environment: Environment) -> Side:
        side = side_in(environment, str(release), self._command, self._folder, self._environments.on_status)
        return self._sides.setdefault(str(release), side)

    def marked(self, result: Result, release: Release, environment: Environment, batch: Batch) -> Result:
        if not (result.outcome == "clean" and self._is_of_use and (last := self._last)):
            return result
        try:
            with self._environments.open(last) as earlier:
                first, second = self._side(last, earlier), self._side(release, environment)
                self._sides = {second.label: second}
                if not first.trains():
                    self._is_of_use = False
                    return result
                found = comparison.compare(first, second)
        except NoAnswer as error:
            found = comparison.failed(error, [])
        if found.status == "error":
            self._is_of_use = found.repeats is not False
            batch.warnings.append(f"Its numbers were not compared with {last}'s: {one_line(found.headline(), 400)}")
            return result
        numbers = {"against": str(last.version), "status": found.status, "steps": found.steps}
        if not found.difference:
            return replace(result, numbers=numbers)
        detail = f"{result.detail}, and parts from {last} {found.difference.brief()}"
        return replace(result, detail=detail, numbers=numbers | {"difference": asdict(found.difference)})
