"""A backward that reaches a freed graph: through a checkpoint, or after an earlier backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from repros.base import messages
from repros.explainer.findings import Record
from repros.reduce import fixes
from repros.reduce.faults import Fault
from repros.reduce.leads import locating
from repros.reduce.leads.locating import RAISES
from repros.reduce.program import CALLS, Program, Ref, Statement
from repros.reduce.trials import Trials


def _hiding(opener: int, program: Program) -> Iterator[Program]:
    """It must still have a hidden input, and a call that is marked as reading that must still do so."""
    read = program.read_from_outside(opener)
    hidden = [program.definers.get(each) for each in read if each not in program.by_number[opener].args]
    outside = {each.number for each in hidden if each}
    readers = [each for each in program.marked if opener in each.within]
    to_the_loss = program.ancestors(*program.of_form("backward"))
    if outside and all(each.number in to_the_loss and outside & program.ancestors(each) for each in readers):
        yield program


def _joined(program: Program, opener: Statement) -> Iterator[tuple[Program, list[Statement]]]:
    """With the first call that mixes a direct argument with a hidden one, and the calls that bring it the hidden one.

    Its direct input becomes the checkpoint's argument, so that the calls before it are not needed.
    """
    direct = {each for each in opener.args if isinstance(each, Ref) and program.variables[each].requires_grad}
    hidden: dict[Ref, list[Statement]] = {}
    for each in (each for each in program.of_form(*CALLS) if opener.number in each.within):
        for ref in set(program.carried(each, opener.number)) - direct:
            hidden[ref] = [program.definers[ref]]
        way = [call for ref in each.inputs for call in hidden.get(ref, ())]
        own = next((ref for ref in each.inputs if ref in direct), None)
        if own and way:
            given = replace(opener, args=(own, *(arg for arg in opener.args if arg != own)))
            rest = program.with_statements(call for call in program if own not in call.results)
            yield locating.marked(rest.changed(given), (each, "reads what was not passed directly")), [each, *way]
            return
        direct.update(each.results if own else ())
        hidden |= {ref: [*way, each] for ref in each.results if way}


def hidden_input(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if end := locating.raiser(program.of_form("backward"), messages.FREED):
        for opener in locating.at(program.of_form("checkpoint"), locating.place_of(finding, "checkpoint"))[:3]:
            marked = locating.marked(program, (opener, "only direct arguments are detached"), (end, RAISES))
            expected, endings = locating.expected(end), partial(_hiding, opener.number)
            for start, seeds in [*_joined(marked, marked.by_number[opener.number]), (marked, [])]:
                yield Fault(start, [opener, *seeds, end], expected, endings, fixes.not_reentrant, needs_fix=True)


def graph_reused(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if not (end := locating.raiser(program.of_form("backward"), messages.FREED)):
        return
    again = program.ancestors(end)
    for first, ancestors in locating.backwards(program):
        if first.number >= end.number or first.kwargs.get("retain_graph"):
            continue
        shared = [each for each in program.of_form(*CALLS) if each.number in ancestors and each.number in again]
        shared = [each for each in shared if not each.base and locating.has_history(program, each)]
        carrier = _carrier(program, first, end, again)
        for made in [*locating.at(shared, locating.place_of(finding, "made"))[:2], *shared[:-3:-1]]:
            marks = [(made, "both passes go through this"), (first, "frees the graph"), (end, RAISES)]
            fix = partial(fixes.retained, backward=first.number)
            if carrier:
                marks.append((carrier, "takes the old graph into the next step"))
                fix = partial(fixes.detached, backward=first.number, reader=carrier.number)
            seeds = [each for each, _ in marks]
            links = [(made, first), (made, carrier or end), (carrier or made, end)]
            endings = partial(_linked, [(one.number, other.number) for one, other in links])
            yield Fault(locating.marked(program, *marks), seeds, locating.expected(end), endings, fix, needs_fix=True)


def _linked(links: Sequence[tuple[int, int]], program: Program) -> Iterator[Program]:
    """The marks say that the first of each pair leads to the second."""
    if all(one in program.ancestors(program.by_number[other]) for one, other in links):
        yield program


def _carrier(program: Program, first: Statement, end: Statement, again: set[int]) -> Statement | None:
    """In a loop whose steps each have something of their own to train, to retain the graph is the wrong fix."""
    later = [each for each in program.of_form(*CALLS) if each.number > first.number and each.number in again]
    leaves = (ref for each in later for ref in each.inputs if ref not in program.definers)
    if first.place != end.place or not any(program.variables[each].requires_grad for each in leaves):
        return None
    return next((each for each in later if program.carried(each, first.number)), None)
