"""One optimizer's idle parameters over the steps. A missing gradient is told only if it lasts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from repros.explainer.detectors.no_gradient.wording import NoGradient
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, Watch, parts_of, unobserved, values, version_of

_PATIENCE = 10  # of its steps


@dataclass
class PendingCheck:
    parameters: frozenset[int]
    reporter: Reporter
    finding: NoGradient
    began: int  # the job's step
    least_steps: int = 1  # for a finding
    unless_blamed: Sequence[Site | None] = ()
    checksums: list[Tensor] = field(
        default_factory=list
    )  # of one parameter, or its gradient: the first, and the latest
    is_from_the_start: bool = False
    is_settled: bool = False


def _gradients(parameters: Sequence[Tensor]) -> set[tuple[int, int, int]]:
    pairs = ((each, each.grad) for each in parameters)
    return {(id(each), id(gradient), version_of(gradient)) for each, gradient in pairs if gradient is not None}


class History:
    """`do_others_train` is given this history and a step of the job's."""

    def __init__(self, watch: Watch, do_others_train: Callable[[History, int], bool]) -> None:
        self._watch, self._do_others_train = watch, do_others_train
        self.steps, self.last_at = 0, 0  # its own count, and the job's at the latest
        self.trained_at = -1  # the job's latest step in which it had a gradient
        self.had_gradients = False
        self.checks: dict[
            object, PendingCheck
        ] = {}  # by the line of the cut. Under None, the optimizer has had nothing
        self.overdue: set[int] = set()
        self.looked_into: set[int] = set()
        self.flattened: set[int] = set()  # their gradients are 0, behind an operator such as round
        self._idle_since: dict[int, int] = {}
        self._before: set[tuple[int, int, int]] = set()
        self._untouched: set[tuple[int, int]] | None = None  # each with its gradient, by the passes since its step

    def backward_began(self, parameters: Sequence[Tensor]) -> None:
        self._before = _gradients(parameters)

    def backward_ended(self, parameters: Sequence[Tensor]) -> None:
        """A gradient that was zeroed, or never cleared, stays in place whether or not backward adds to it."""
        same = {each[:2] for each in self._before & _gradients(parameters)} if self._before else set()
        self._untouched = same if self._untouched is None else same & self._untouched

    def idle_among(self, parameters: Sequence[Tensor]) -> set[int]:
        untouched, self._untouched = self._untouched or (), None
        pairs = ((id(each), each.grad) for each in parameters if each.requires_grad)
        return {key for key, grad in pairs if grad is None or (key, id(grad)) in untouched} | self.flattened

    def stepped(self, idle: set[int]) -> None:
        self._idle_since = {key: self._idle_since.get(key, self.steps) for key in idle}
        self.steps += 1
        self.overdue = self.idle_for(_PATIENCE)

    def idle_for(self, steps: int) -> set[int]:
        return {key for key, since in self._idle_since.items() if self.steps - since >= steps}

    def add(self, line: object, check: PendingCheck) -> None:
        check.is_from_the_start = not any(self._idle_since.get(each) for each in check.parameters)
        self.checks[line] = check

    def review(self, parameters: list[Tensor], may_settle: bool = True) -> None:
        for line, check in list(self.checks.items()):
            own = [each for each in parameters if id(each) in check.parameters]
            if own and not any(id(each) in self._idle_since for each in own):
                del self.checks[line]
            elif not check.is_settled:
                self._take_checksum(check, [each for each in own if id(each) in self._idle_since][:1])
                if may_settle and (self.steps >= 2 * _PATIENCE if line is None else check.parameters & self.overdue):
                    self._settle(check)

    def _take_checksum(self, check: PendingCheck, idle: list[Tensor]) -> None:
        """One that has a gradient moves by momentum or decay, so there it is the gradient that must stay the same."""
        with unobserved():
            parts = [part for each in idle for part in parts_of(each if each.grad is None else each.grad)]
            check.checksums = [*check.checksums[:1], *map(values.fingerprint, parts[:1])]

    def conclude(self, with_a_line: bool) -> None:
        for line, check in self.checks.items():
            if check.is_from_the_start and not check.is_settled and with_a_line == (line is not None):
                self._settle(check)

    def _settle(self, check: PendingCheck) -> None:
        """Parameters that move with no gradient are updated some other way, as an EMA teacher's are."""

        def judge(has_moved: list[float]) -> None:
            if not any(has_moved) and not check.reporter.has_blamed(*check.unless_blamed, warnings=True):
                trains = self.trained_at >= check.began or self._do_others_train(self, check.began)
                check.reporter.report(replace(check.finding, is_warning=trains or self.steps < check.least_steps))

        check.is_settled = True
        with unobserved():
            self._watch.read_later([check.checksums[0] != each for each in check.checksums[1:]], judge)
