"""End a program with an assertion that shows a silent fault, by the wrong value and the right one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from repros.base.rounding import TOLERANCE, is_within
from repros.reduce.program import Code, Program, Ref, Statement, code_line
from repros.reduce.trials import Outcome

SAYS = ", and should be "
_MARGIN = 10  # times the tolerance for rounding
_LEAST_SIZE = 1.0  # to measure an error against. Random inputs give results of about 1


class Observed(NamedTuple):
    ref: Ref
    is_gradient: bool

    @property
    def code(self) -> str:
        return "{0}.grad" if self.is_gradient else "{0}"

    @property
    def words(self) -> str:
        return "the gradient of {0}" if self.is_gradient else "{0}"


def trained(program: Program, statements: Sequence[Statement]) -> list[Observed]:
    """The gradients of the leaves that lead to them, the nearest first."""
    numbers = sorted(program.ancestors(*statements), reverse=True)
    refs = dict.fromkeys(ref for each in numbers for ref in program.by_number[each].inputs)
    return [Observed(each, True) for each in refs if each in program.leaves and program.variables[each].requires_grad]


def results(statement: Statement) -> list[Observed]:
    return [Observed(each, False) for each in (*statement.results, *statement.writes)]


def _asserting(program: Program, what: Observed, condition: str, right: str, shown: str = ".tolist()") -> Program:
    got = "got" if what.is_gradient else what.code
    lines = [f"got = {what.code}"] * what.is_gradient
    lines += [f'assert {got}{condition}, f"{what.words} is {{{{{got}{shown}}}}}{SAYS}{right}"']
    return program.with_code("\n".join(lines), what.ref)


def is_finite(program: Program, what: Observed) -> Program:
    return _asserting(program, what, ".isfinite().all()", "finite")


def is_there(program: Program, what: Observed) -> Program:
    return _asserting(program, what, " is not None", "a tensor", shown="")


def is_not_zero(program: Program, what: Observed) -> Program:
    return _asserting(program, what, ".any()", "other than 0")


def probe(program: Program, observed: Sequence[Observed]) -> Program:
    """Its trial gives those values, and the leaves' as they were made."""
    first = code_line("given = [each.clone() for each in {0}]", program.leaves)
    listed = [Code(each.code, (each.ref,)) for each in observed]
    return program.with_one_more(first, program.statements[0], before=True).with_code("observed = {0}", listed)


def _gap(one: float, other: float) -> float:
    gap = 0.0 if str(one) == str(other) else abs(one - other)
    return math.inf if math.isnan(gap) else gap


def has_the_right_value(program: Program, observed: Sequence[Observed], got: Outcome, right: Outcome) -> Program | None:
    """On the element that is the furthest off, if the probes differ by far more than rounding."""
    if got.raised or right.raised or str(got.values["given"]) != str(right.values["given"]):
        return None
    text = repr([program.statements, [program.variables[each].dtype for each in program.leaves]])
    dtypes = [each for each in TOLERANCE if each in text] + ["float16"] * ("'cuda'" in repr(program.variables))
    tolerance = _MARGIN * max(TOLERANCE[each] for each in ["float32", *dtypes])
    for what, ours, theirs in zip(observed, got.values["observed"], right.values["observed"], strict=True):
        if not (ours and theirs and len(ours) == len(theirs) and all(map(math.isfinite, theirs))):
            continue
        gaps = list(map(_gap, ours, theirs))
        if not is_within(math.hypot(*gaps), math.hypot(*theirs), tolerance, _LEAST_SIZE):
            at = gaps.index(max(gaps))
            limit = 10.0 ** math.floor(math.log10(min(gaps[at] / 2, tolerance * max(abs(theirs[at]), 1))))
            element, words = (f".flatten()[{at}]", f"element {at} of {what.words}") if theirs[1:] else ("", what.words)
            lines = (
                f"got, right = {what.code}{element}.item(), {theirs[at]:.6g}",
                f'assert abs(got - right) < {limit:g}, f"{words} is {{{{got:g}}}}{SAYS}{{{{right}}}}"',
            )
            return program.with_code("\n".join(lines), what.ref)
    return None
