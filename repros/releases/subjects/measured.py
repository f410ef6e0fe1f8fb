"""A command's time or memory, as the subject of a bisection."""

from __future__ import annotations

import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from repros.base import files
from repros.base.errors import NoAnswer
from repros.releases.environments.environment import Environment
from repros.releases.inside import exit_recorder, meter
from repros.releases.subjects import Behaviour
from repros.releases.subjects.command import Command

_RUNS_AT_AN_END, _RUNS = 5, 3
_NOISE_MARGIN = 2  # the ends must be this many times as far apart as either one's own runs are
_LEAST_SHARE = 0.1
_NEAR = 1 / 3  # of the way from one end to the other


@dataclass(frozen=True)
class _Quantity:
    column: int  # of a reading
    unit: str
    scale: float
    least: float  # a smaller change is none. A release's own code takes some memory once it is used


_QUANTITIES = {"time": _Quantity(1, "s", 1, 0.05), "memory": _Quantity(2, "MB", 1e6, 32)}


def _spread(samples: list[float]) -> float:
    """Without the worst, as a first run fills the caches."""
    return sorted(samples)[-2] - min(samples)


@dataclass(frozen=True)
class Measured(Command):
    """The first two releases that it runs on are the ends."""

    measure: str = "time"
    _ends: list[list[float]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{super().name} ({self.measure})"

    @property
    def confirmations(self) -> int:
        return 2  # of three runs each, against a gap that is far above the noise

    def arguments(self, device: str) -> str:
        return f"--measure {self.measure} {super().arguments(device)}"

    def matrix_arguments(self, device: str) -> str | None:
        return None

    def _sample(self, environment: Environment, log: Path) -> float:
        """The largest among the Pythons that trained, or else among all that imported torch."""
        start = f"exec(open({meter.__file__!r}).read()); start()"
        with tempfile.NamedTemporaryFile(dir=log.parent, prefix=".readings-") as file:
            if failure := self._execute(environment, log, {exit_recorder.STARTUP: start, meter.READINGS: file.name}):
                raise NoAnswer(f"it failed, so there is nothing to measure ({failure.detail})")
            readings = [list(map(float, each.split())) for each in files.tail(Path(file.name), files.MIB).splitlines()]
        if not readings:
            raise NoAnswer("it ran no Python that imported torch and then exited normally")
        quantity = _QUANTITIES[self.measure]
        return max(readings, key=lambda each: (each[0], each[quantity.column]))[quantity.column] / quantity.scale

    def run_once(self, environment: Environment, log: Path) -> Behaviour:
        quantity, is_an_end = _QUANTITIES[self.measure], len(self._ends) < 2
        samples = [self._sample(environment, log) for _ in range(_RUNS_AT_AN_END if is_an_end else _RUNS)]
        self._ends.extend([samples] * is_an_end)
        own, old, new = map(statistics.median, (samples, self._ends[0], self._ends[-1]))
        low, high = min(samples), max(samples)
        detail = f"{own:.4g} {quantity.unit}, the median of {len(samples)} from {low:.4g} to {high:.4g}"
        noise = max(_NOISE_MARGIN * max(map(_spread, self._ends)), _LEAST_SHARE * min(old, new), quantity.least)
        if abs(new - old) <= noise:
            within = f"; a change of under {noise:.2g} {quantity.unit} is taken for noise" * (len(self._ends) == 2)
            return Behaviour("old", detail + within)
        share = (own - old) / (new - old)
        return Behaviour("old" if share < _NEAR else "new" if share > 1 - _NEAR else "between", detail)
