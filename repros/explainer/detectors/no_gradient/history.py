"""One optimizer's idle parameters over the steps. A missing gradient is told only if it lasts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from repros.explainer.detectors.no_gradient.wording import NoGradient
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, Watch, parts_of, unobserved, values

_PATIENCE = 10  # of its steps


@dataclass
class PendingCheck:
    parameters: frozenset[int]
    reporter: Reporter
    finding: NoGradient
    unless_blamed: Sequence[Site | None] = ()
    checksums: list[Tensor] = field(default_factory=list)  # of one parameter: the first, and the latest
    is_from_the_start: bool = False
    is_settled: bool = False


class History:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.steps, self.last_at = 0, 0  # its own count, and the job's at the latest
        self.had_gradients = False
        self.checks: dict[object, PendingCheck] = {}  # by line
        self.overdue: set[int] = set()
        self.looked_into: set[int] = set()
        self._idle_since: dict[int, int] = {}

    def stepped(self, idle: set[int]) -> None:
        self._idle_since = {key: self._idle_since.get(key, self.steps) for key in idle}
        self.steps += 1
        self.overdue = {key for key, since in self._idle_since.items() if self.steps - since >= _PATIENCE}

    def add(self, line: object, check: PendingCheck) -> None:
        check.is_from_the_start = not any(self._idle_since.get(each) for each in check.parameters)
        self.checks[line] = check

    def review(self, parameters: list[Tensor]) -> None:
        for line, check in list(self.checks.items()):
            own = [each for each in parameters if id(each) in check.parameters]
            if own and all(each.grad is not None for each in own):
                del self.checks[line]
            elif not check.is_settled:
                with unobserved():
                    check.checksums = [
                        *check.checksums[:1],
                        *map(values.fingerprint, parts_of(own[0])[:1] if own else []),
                    ]
                if check.parameters & self.overdue or (not own and self.steps >= _PATIENCE):
                    self._settle(check)

    def conclude(self) -> None:
        for check in self.checks.values():
            if check.is_from_the_start and not check.is_settled:
                self._settle(check)

    def _settle(self, check: PendingCheck) -> None:
        """Parameters that move with no gradient are updated some other way, as an EMA teacher's are."""

        def judge(has_moved: list[float]) -> None:
            if not any(has_moved) and not check.reporter.has_blamed(*check.unless_blamed, warnings=True):
                check.reporter.report(check.finding)

        check.is_settled = True
        with unobserved():
            self._watch.read_later([check.checksums[0] != each for each in check.checksums[1:]], judge)
