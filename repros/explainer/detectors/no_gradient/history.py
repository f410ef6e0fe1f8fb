"""One optimizer's idle parameters over the steps. A missing gradient is told only if it lasts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from repros.explainer.detectors.no_gradient.wording import NoGradient
from repros.watch.blocks import Audience
from repros.watch.memory import parts_of, unobserved
from repros.watch.readings import Readings
from repros.watch.sites import Site
from repros.watch.values import fingerprint

_PATIENCE = 10  # of its steps


@dataclass
class Doubt:
    parameters: frozenset[int]
    audience: Audience
    finding: NoGradient
    unless_blamed: Sequence[Site | None] = ()
    checksums: list[Tensor] = field(default_factory=list)  # of one parameter: the first, and the latest
    is_from_the_start: bool = False
    is_settled: bool = False


class History:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self.steps, self.last_at = 0, 0  # its own count, and the job's at the latest
        self.had_gradients = False
        self.doubts: dict[object, Doubt] = {}  # by line
        self.overdue: set[int] = set()
        self.looked_into: set[int] = set()
        self._idle_since: dict[int, int] = {}

    def stepped(self, idle: set[int]) -> None:
        self._idle_since = {key: self._idle_since.get(key, self.steps) for key in idle}
        self.steps += 1
        self.overdue = {key for key, since in self._idle_since.items() if self.steps - since >= _PATIENCE}

    def add(self, line: object, doubt: Doubt) -> None:
        doubt.is_from_the_start = not any(self._idle_since.get(each) for each in doubt.parameters)
        self.doubts[line] = doubt

    def review(self, parameters: list[Tensor]) -> None:
        for line, doubt in list(self.doubts.items()):
            own = [each for each in parameters if id(each) in doubt.parameters]
            if own and all(each.grad is not None for each in own):
                del self.doubts[line]
            elif not doubt.is_settled:
                with unobserved():
                    doubt.checksums = [*doubt.checksums[:1], *map(fingerprint, parts_of(own[0])[:1] if own else [])]
                if doubt.parameters & self.overdue or (not own and self.steps >= _PATIENCE):
                    self._settle(doubt)

    def conclude(self) -> None:
        for doubt in self.doubts.values():
            if doubt.is_from_the_start and not doubt.is_settled:
                self._settle(doubt)

    def _settle(self, doubt: Doubt) -> None:
        """Parameters that move with no gradient are updated some other way, as an EMA teacher's are."""

        def judge(has_moved: list[float]) -> None:
            if not any(has_moved) and not doubt.audience.has_blamed(*doubt.unless_blamed, warnings=True):
                doubt.audience.report(doubt.finding)

        doubt.is_settled = True
        with unobserved():
            self._readings.ask([doubt.checksums[0] != each for each in doubt.checksums[1:]], judge)
