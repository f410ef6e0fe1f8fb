"""For each kind of fault, find the statements that are to blame in a recording, the likeliest first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from repros.base import messages
from repros.explainer.findings import Record
from repros.reduce import assertions, fixes, locating
from repros.reduce.assertions import Observed
from repros.reduce.faults import FAILED_ASSERTION, Expected, Fault, Finder, exactly, like
from repros.reduce.locating import RAISES
from repros.reduce.program import CALLS, Program, Ref, Statement
from repros.reduce.script import script
from repros.reduce.trials import Trials

_FLAT = "round", "sign", "floor", "ceil", "trunc"


def _raiser(program: Program, words: str = "") -> Statement | None:
    return next((each for each in reversed(program.statements) if each.raised and words in each.raised.message), None)


def _expected(end: Statement) -> Expected:
    return like(end.raised) if end.raised else FAILED_ASSERTION


def _leads_to_backward(program: Program, what: Observed) -> bool:
    return what in assertions.trained(program, program.of_form("backward"))


def _overwriting(program: Program, saver: Statement, writer: Statement, end: Statement, trials: Trials) -> Fault:
    how = "DDP broadcasts the buffers, and so writes over it" if writer.form == "ddp" else "writes over it"
    marked = locating.marked(
        program, (saver, "saves a tensor for backward"), (writer, how), (end, RAISES * bool(end.raised))
    )
    fix = partial(fixes.not_overwritten, saver=saver.number, writer=writer.number)
    fault = Fault(marked, [saver, writer, end], _expected(end), fixes=fix, needs_fix=True)
    if not end.raised:
        return replace(fault, endings=partial(_against_the_fix, fix, trials), fixes=lambda ended: [ended])
    forwards = {each for each in saver.within if program.by_number[each].form == writer.form == "ddp"}
    return replace(fault, endings=lambda each: [each] if forwards <= each.by_number.keys() else [])


def overwritten(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    writers = locating.at([each for each in program if each.writes], locating.place_of(finding, "write"))
    savers = locating.at(
        [each for each in program.of_form(*CALLS) if each.writes or not each.base], locating.place_of(finding, "saved")
    )
    for end, ancestors in locating.backwards(program):
        for saver in (each for each in savers if each.number in ancestors and (end.raised or finding["silent"])):
            held = program.storages([*saver.inputs, *saver.results])
            between = (each for each in writers if saver.number < each.number < end.number)
            for writer in itertools.islice((each for each in between if held & program.storages(each.writes)), 2):
                yield _overwriting(program, saver, writer, end, trials)


def _against_the_fix(
    fix: Callable[[Program], Iterable[Program]], trials: Trials, program: Program
) -> Iterator[Program]:
    for fixed in fix(program):
        observed = assertions.trained(program, program.of_form("backward"))
        probe = script(assertions.probe(fixed, observed))
        if ended := assertions.has_the_right_value(fixed, observed, trials.run(probe), trials.run(probe, fixed=True)):
            yield ended


def _hiding(opener: int, program: Program) -> Iterator[Program]:
    read = {ref for each in program if opener in each.within for ref in each.inputs}
    hidden = [program.definers.get(each) for each in read if each not in program.by_number[opener].args]
    if any(each and opener not in each.within for each in hidden):
        yield program


def hidden_input(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if end := _raiser(program, messages.FREED):
        for opener in locating.at(program.of_form("checkpoint"), locating.place_of(finding, "checkpoint"))[:3]:
            marked = locating.marked(program, (opener, "only direct arguments are detached"), (end, RAISES))
            endings = partial(_hiding, opener.number)
            yield Fault(marked, [opener, end], _expected(end), endings, fixes.not_reentrant, needs_fix=True)


def graph_reused(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if not (end := _raiser(program, messages.FREED)):
        return
    again = program.ancestors(end)
    for first, ancestors in locating.backwards(program):
        if first.number >= end.number or first.kwargs.get("retain_graph"):
            continue
        shared = [each for each in program.of_form(*CALLS) if each.number in ancestors and each.number in again]
        shared = [each for each in shared if not each.base and _has_history(program, each)]
        carrier = _carrier(program, first, end)
        for made in [*locating.at(shared, locating.place_of(finding, "made"))[:2], *shared[:-3:-1]]:
            marks = [(made, "both passes go through this"), (first, "frees the graph"), (end, RAISES)]
            fix = partial(fixes.retained, backward=first.number)
            if carrier:
                marks.append((carrier, "takes the old graph into the next step"))
                fix = partial(fixes.detached, backward=first.number, reader=carrier.number)
            seeds = [each for each, _ in marks]
            links = [(made, first), (made, carrier or end), (carrier or made, end)]
            endings = partial(_linked, [(one.number, other.number) for one, other in links])
            yield Fault(locating.marked(program, *marks), seeds, _expected(end), endings, fix, needs_fix=True)


def _linked(links: Sequence[tuple[int, int]], program: Program) -> Iterator[Program]:
    """The marks say that the first of each pair leads to the second."""
    if all(one in program.ancestors(program.by_number[other]) for one, other in links):
        yield program


def _carrier(program: Program, first: Statement, end: Statement) -> Statement | None:
    """In a loop whose steps each have something of their own to train, to retain the graph is the wrong fix."""
    again = program.ancestors(end)
    later = [each for each in program.of_form(*CALLS) if each.number > first.number and each.number in again]
    leaves = (ref for each in later for ref in each.inputs if ref not in program.definers)
    if first.place != end.place or not any(program.variables[each].requires_grad for each in leaves):
        return None
    return next((each for each in later if program.carried(each, first.number)), None)


def _has_history(program: Program, statement: Statement) -> bool:
    return any(program.variables[each].requires_grad for each in (*statement.results, *statement.writes))


def _cuts(program: Program, finding: Record) -> list[Statement]:
    """The place of a `no_grad` is that of its block, so what it cuts off is known by the parameters."""
    place, calls = locating.place_of(finding, "cut"), program.of_form(*CALLS)
    given = [each for each in calls if any(program.variables[ref].requires_grad for ref in each.inputs)]
    ends = [each for each in given if not _has_history(program, each) or each.function.endswith(_FLAT)]
    blocks = {each.number for each in program if each.function == "torch.no_grad"}
    inside = [each for each in reversed(ends) if blocks.intersection(each.within)]
    starved = [
        each for each in inside if any(program.variables[ref].path in finding["parameters"] for ref in each.inputs)
    ]
    return [*locating.at([*program.of_form("checkpoint"), *ends], place), *(starved or inside * bool(place))]


def _starving(cut: int, is_loud: bool, program: Program) -> Iterator[Program]:
    behind = [each for each in program if each.number == cut or cut in each.within]
    is_flat = program.by_number[cut].function.endswith(_FLAT)
    for what in (each for each in assertions.trained(program, behind) if _leads_to_backward(program, each)):
        yield program if is_loud else (assertions.is_not_zero if is_flat else assertions.is_there)(program, what)


def no_gradient(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if refusal := _raiser(program, messages.UNREDUCED):
        yield from _unreduced(program, finding, refusal)
    cuts = _cuts(program, finding)
    for end, ancestors in locating.backwards(program):
        inside = {number for each in ancestors for number in program.by_number[each].within}
        for cut in [each for each in cuts if each.number in ancestors or each.number in inside][:4]:
            marked = locating.marked(program, (cut, "cuts the gradient off"), (end, RAISES if end.raised else ""))
            fix = partial(fixes.uncut, cut=cut.number)
            endings = partial(_starving, cut.number, bool(end.raised))
            yield Fault(marked, [cut, end], _expected(end), endings, fix, needs_fix=bool(next(fix(marked), None)))


def _unreduced(program: Program, finding: Record, refusal: Statement) -> Iterator[Fault]:
    forwards = [each for each in program.of_form("ddp") if each.function == refusal.function]
    for end, ancestors in itertools.islice(locating.backwards(program), 1):
        for first in [each for each in forwards if each.number < end.number][-1:]:
            own = [each for each in program.of_form(*CALLS) if each.number in ancestors and first.number in each.within]
            used = [each for each in own if any(program.variables[ref].is_parameter for ref in each.inputs)]
            marked = locating.marked(program, (refusal, RAISES))
            yield Fault(
                marked,
                [*used[-1:], first, end, refusal],
                _expected(refusal),
                fixes=fixes.finding_unused,
                needs_fix=True,
            )


def _are_finite(program: Program, refs: Iterable[Ref]) -> bool:
    extremes = (program.variables[each].extremes for each in refs if program.variables[each].is_float)
    return all(ends and all(map(math.isfinite, ends)) for ends in extremes)


def _not_finite(maker: int, program: Program) -> Iterator[Program]:
    """No other call may be left that could have made it."""
    statement = program.by_number[maker]
    if all(each is statement or (each.base and not each.writes) for each in program.of_form(*CALLS)):
        observed = (
            assertions.trained(program, [statement]) if program.of_form("backward") else assertions.results(statement)
        )
        yield from (assertions.is_finite(program, each) for each in observed)


def non_finite(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    """One that was given an infinity is to blame only if that was a mask, and so in the finding too."""
    place, backwards = locating.place_of(finding, "made"), list(locating.backwards(program))
    makers = locating.at([each for each in program.of_form(*CALLS) if each.writes or not each.base], place)
    was_given_one = any(isinstance(each.get(end), str) for each in finding["inputs"] for end in ("min", "max"))
    for maker in [each for each in makers if locating.is_named(each, place)] or makers:
        is_in_backward = _are_finite(program, [*maker.results, *maker.writes])
        seeds = [end for end, ancestors in backwards if is_in_backward and maker.number in ancestors][-1:]
        is_sound = was_given_one or _are_finite(program, set(maker.inputs) - set(maker.writes))
        if is_sound and (seeds or not is_in_backward):
            marked = locating.marked(
                program, (maker, "its gradient is not finite" if seeds else "its result is not finite")
            )
            endings, fix = partial(_not_finite, maker.number), partial(fixes.in_range, maker=maker.number)
            yield Fault(marked, [maker, *seeds], FAILED_ASSERTION, endings, fix, needs_values=True)


def exception(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if (end := _raiser(program, finding["message"])) and end.raised:
        roots = [maker for ref in end.inputs for maker in program.makers(ref, end) if end.form == "backward"]
        yield Fault(locating.marked(program, (end, RAISES)), [end, *roots], exactly(end.raised), needs_values=True)


BY_KIND: dict[str, Finder] = {
    "overwritten": overwritten,
    "hidden-checkpoint-input": hidden_input,
    "graph-reused": graph_reused,
    "no-gradient": no_gradient,
    "non-finite": non_finite,
    "exception": exception,
}


def with_only_the_unused(program: Program, finding: Record) -> Program:
    """DDP's forward was recorded with all parameters. A script needs only one that the finding names."""
    named = set(finding.get("parameters", ()) if _raiser(program, messages.UNREDUCED) else ())

    def unused(opener: Statement) -> Statement:
        return replace(opener, args=tuple(each for each in opener.args if program.variables[each].path in named)[:1])

    return program.changed(*map(unused, program.of_form("ddp")))
