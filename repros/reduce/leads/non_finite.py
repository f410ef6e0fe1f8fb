"""The call that makes a NaN or an infinity, in the forward or in backward."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from repros.explainer.findings import Record
from repros.reduce import assertions, fixes
from repros.reduce.faults import FAILED_ASSERTION, Fault
from repros.reduce.leads import locating
from repros.reduce.program import CALLS, Program, Ref, Statement, atoms, swapper
from repros.reduce.trials import Trials

_IN_FORWARD = "its result is not finite"


def _extremes(program: Program, refs: Iterable[Ref]) -> list[float]:
    """One that could not be measured counts as NaN."""
    floats = (each for each in map(program.variables.__getitem__, refs) if each.is_float and each.elements)
    return [end for each in floats for end in each.extremes or [math.nan]]


def _gives_finite(program: Program, statement: Statement) -> bool:
    return all(map(math.isfinite, _extremes(program, [*statement.results, *statement.writes])))


def _is_a_mask(statement: Statement) -> bool:
    """What is told to write an infinity does no wrong."""
    given = atoms([statement.args, *statement.kwargs.values()])
    return any(isinstance(each, float) and not math.isfinite(each) for each in given)


def _not_finite(program: Program, maker: int, mask: int | None) -> Iterator[Program]:
    """No other call may be left that could have made it."""
    if any(not each.mark and (each.writes or not each.base) for each in program.of_form(*CALLS)):
        return
    statement, ends = program.by_number[maker], program.of_form("backward")
    observed = assertions.trained(program, [statement]) if ends else assertions.results(statement)
    if mask is not None:
        hiding = program.by_number[mask]
        if not ends or ends[0].args != (hidden := (*hiding.results, *hiding.writes)[:1]):
            return
        program = program.with_code("assert {0}.isfinite().all()", *hidden, after=hiding)
    yield from (assertions.is_finite(program, each) for each in observed)


def _fault(
    program: Program, maker: Statement, words: str, end: Statement | None = None, mask: Statement | None = None
) -> Fault:
    marks = [(maker, words)]
    marks += [(mask, "hides that from the loss, but not from the gradient")] if mask else []
    endings = partial(_not_finite, maker=maker.number, mask=mask.number if mask else None)
    seeds, fix = list(filter(None, [maker, mask, end])), partial(fixes.in_range, maker=maker.number)
    return Fault(locating.marked(program, *marks), seeds, FAILED_ASSERTION, endings, fix, needs_values=True)


def _in_backward(program: Program, maker: Statement, end: Statement, ancestors: set[int]) -> Iterator[Fault]:
    if _gives_finite(program, maker):
        yield _fault(program, maker, "its gradient is not finite", end)
        return
    spoilt, later = {*maker.results, *maker.writes}, (each for each in program if each.number > maker.number)
    for each in (each for each in later if each.number in ancestors and spoilt.intersection(each.inputs)):
        if each.form in CALLS and locating.has_history(program, each) and _gives_finite(program, each):
            # The calls between the two are left out, so the mask is laid straight on the maker's result.
            result = (*maker.results, *maker.writes)[0]
            mask = each.with_atoms(swapper(dict.fromkeys(spoilt, result)))
            yield _fault(program, maker, _IN_FORWARD, end, mask)
            return
        spoilt.update(each.results)


def _reading_bad_data(program: Program, calls: Sequence[Statement], named: Sequence[Statement]) -> Iterator[Fault]:
    """The first call to mix it with what trains. The finding's line may be where it was loaded.

    Away from that line, an infinity may be a mask.
    """
    for each in calls:
        untrained = (
            ref for ref in each.inputs if not (ref in program.definers and program.variables[ref].requires_grad)
        )
        data = _extremes(program, untrained)
        is_bad = any(map(math.isnan, data)) or (any(map(math.isinf, data)) and each in named)
        if is_bad and locating.has_history(program, each) and not _gives_finite(program, each):
            yield _fault(program, each, "reads data that is not finite")
            return


def non_finite(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    """One that was given an infinity is to blame only if that was a mask, and so in the finding too."""
    place, backwards = locating.place_of(finding, "made"), list(locating.backwards(program))
    calls = [each for each in program.of_form(*CALLS) if (each.writes or not each.base) and not _is_a_mask(each)]
    makers = locating.at(calls, place)
    if not (operator := (place or {}).get("op")):
        yield from _reading_bad_data(program, calls, makers)
        return
    if operator.endswith("Backward"):  # a Function's own, which the calls of its forward cannot stand in for
        makers = [each for each in makers if each.definition]
    was_given_one = any(isinstance(each.get(end), str) for each in finding["inputs"] for end in ("min", "max"))
    for maker in [each for each in makers if locating.is_named(each, place)] or makers:
        given = _extremes(program, set(maker.inputs) - set(maker.writes))
        is_sound = not any(map(math.isnan, given)) and (was_given_one or all(map(math.isfinite, given)))
        is_finite = _gives_finite(program, maker)
        if "backward" in operator.lower() and (is_sound or not is_finite):
            for end, ancestors in [each for each in backwards if maker.number in each[1]][-1:]:
                yield from _in_backward(program, maker, end, ancestors)
        if is_sound and not is_finite:
            yield _fault(program, maker, _IN_FORWARD)
