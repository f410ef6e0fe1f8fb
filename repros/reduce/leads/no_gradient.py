"""A cut in the graph, or a parameter that DDP waits for in vain."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from repros.base import messages
from repros.explainer.findings import Record
from repros.reduce import assertions, fixes
from repros.reduce.assertions import Observed
from repros.reduce.faults import Fault
from repros.reduce.leads import locating
from repros.reduce.leads.locating import RAISES
from repros.reduce.program import CALLS, Code, Program, Statement, Variable
from repros.reduce.trials import Trials

_FLAT = "round", "sign", "floor", "ceil", "trunc"
# A script needs no NumPy, so a list stands for an array.
_LEAVING = {"item": "{0}.item()", "__float__": "float({0})", "tolist": "{0}.tolist()"}
_LEAVING |= {"detach": "{0}.detach().tolist()", "data": "{0}.data.tolist()"}


def _leads_to_backward(program: Program, what: Observed) -> bool:
    return what in assertions.trained(program, program.of_form("backward"))


def _cuts(program: Program, finding: Record) -> list[Statement]:
    """The place of a `no_grad` is that of its block, so what it cuts off is known by the parameters."""
    place, calls = locating.place_of(finding, "cut"), program.of_form(*CALLS)
    given = [each for each in calls if any(program.variables[ref].requires_grad for ref in each.inputs)]
    ends = [
        each for each in given if not locating.has_history(program, each) or each.function.endswith((*_FLAT, ".tensor"))
    ]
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


def _cutting(program: Program, cut: Statement, end: Statement) -> Fault:
    marked = locating.marked(program, (cut, "cuts the gradient off"), (end, RAISES if end.raised else ""))
    fix, endings = partial(fixes.uncut, cut=cut.number), partial(_starving, cut.number, bool(end.raised))
    return Fault(marked, [cut, end], locating.expected(end), endings, fix, needs_fix=bool(next(fix(marked), None)))


def _round_trip(program: Program, cut: Statement, end: Statement) -> Fault:
    """The way of the values back into torch was not recorded, so the loss is made straight from them."""
    source, loss = cut.inputs[0], program.unused_ref
    values, options = Code(_LEAVING[cut.function], (source,)), {} if end.raised else {"requires_grad": True}
    cut = Statement(cut.number, "function", "torch.tensor", (values,), options, (loss,), place=cut.place)
    end, made = replace(end, args=(loss,)), Variable(program.variables[source].shape, name="loss")
    return _cutting(program.changed(cut, end).with_variables({loss: made}), cut, end)


def no_gradient(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    if refusal := locating.raiser(program.statements, messages.UNREDUCED):
        yield from _unreduced(program, finding, refusal)
    cuts, backwards = _cuts(program, finding), list(locating.backwards(program))
    for end, ancestors in backwards:
        reached = locating.with_their_regions(program, ancestors)
        for cut in [each for each in cuts if each.number in reached][:4]:
            yield _cutting(program, cut, end)
    for end, _ in backwards[:1]:
        for cut in [each for each in cuts if each.function in _LEAVING and each.number < end.number][:1]:
            yield _round_trip(program, cut, end)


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
                locating.expected(refusal),
                fixes=fixes.finding_unused,
                needs_fix=True,
            )


def with_only_the_unused(program: Program, finding: Record) -> Program:
    """DDP's forward was recorded with all parameters. A script needs only one that the finding names."""
    named = set(finding.get("parameters", ()) if locating.raiser(program.statements, messages.UNREDUCED) else ())

    def unused(opener: Statement) -> Statement:
        return replace(opener, args=tuple(each for each in opener.args if program.variables[each].path in named)[:1])

    return program.changed(*map(unused, program.of_form("ddp")))
