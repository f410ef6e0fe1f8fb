"""A saved tensor that is written to before backward reads it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from repros.explainer.findings import Record
from repros.reduce import assertions, fixes
from repros.reduce.faults import Fault
from repros.reduce.leads import locating
from repros.reduce.leads.locating import RAISES
from repros.reduce.program import CALLS, Program, Statement
from repros.reduce.script import script
from repros.reduce.trials import Trials

_STRONG = 0.5


def _overwriting(program: Program, saver: Statement, writer: Statement, end: Statement, trials: Trials) -> Fault:
    how = "DDP broadcasts the buffers, and so writes over it" if writer.form == "ddp" else "writes over it"
    marked = locating.marked(
        program, (saver, "saves a tensor for backward"), (writer, how), (end, RAISES * bool(end.raised))
    )
    fix = partial(fixes.not_overwritten, saver=saver.number, writer=writer.number)
    readers = [each for each in program.body(saver.number) if set(each.inputs) & set(saver.inputs)]
    fault = Fault(marked, [saver, *readers[:1], writer, end], locating.expected(end), fixes=fix, needs_fix=True)
    if not end.raised:
        are_indices = not all(program.variables[each].is_float for each in writer.writes)  # which would all be 0
        endings = partial(_against_the_fix, fix, trials)
        return replace(fault, endings=endings, fixes=lambda ended: [ended], needs_values=are_indices)
    forwards = {each for each in saver.within if program.by_number[each].form == writer.form == "ddp"}
    return replace(fault, endings=lambda each: [each] if forwards <= each.by_number.keys() else [])


def _stronger(writer: Statement) -> Statement:
    """With a rate of 1e-5, or a decay of 0.999, the wrong gradient would pass for rounding."""
    if writer.form == "step":
        return replace(writer, kwargs={**writer.kwargs, "lr": _STRONG})
    return writer.with_atoms(lambda atom: _STRONG if type(atom) is float else atom)


def _with_its_statistics(statement: Statement) -> Statement:
    """BatchNorm writes them without moving their versions."""
    is_training = statement.function.endswith(".batch_norm") and statement.kwargs.get("training")
    return replace(statement, writes=tuple(filter(None, statement.args[1:3]))) if is_training else statement


def _with_its_inputs(program: Program, saver: Statement) -> Statement:
    """A non-reentrant checkpoint's arguments are not recorded, so all that it reads from outside are taken as such."""
    if saver.form != "checkpoint" or saver.args:
        return saver
    read = program.read_from_outside(saver.number)
    return replace(saver, args=tuple(each for each in read if not program.variables[each].is_parameter))


def overwritten(program: Program, finding: Record, trials: Trials) -> Iterator[Fault]:
    writers = locating.at(
        [each for each in map(_with_its_statistics, program) if each.writes], locating.place_of(finding, "write")
    )
    calls = [each for each in program.of_form(*CALLS, "checkpoint") if each.writes or not each.base]
    savers = [_with_its_inputs(program, each) for each in locating.at(calls, locating.place_of(finding, "saved"))]
    for end, ancestors in locating.backwards(program):
        reached = locating.with_their_regions(program, ancestors)
        for saver in (each for each in savers if each.number in reached and (end.raised or finding["silent"])):
            held = program.storages([*saver.inputs, *saver.results])
            between = (each for each in writers if saver.number < each.number < end.number)
            for writer in itertools.islice((each for each in between if held & program.storages(each.writes)), 2):
                yield _overwriting(program, saver, writer, end, trials)
                if not end.raised and (stronger := _stronger(writer)) != writer:
                    yield _overwriting(program, saver, stronger, end, trials)


def _against_the_fix(
    fix: Callable[[Program], Iterable[Program]], trials: Trials, program: Program
) -> Iterator[Program]:
    for fixed in fix(program):
        observed = assertions.trained(program, program.of_form("backward"))
        probe = script(assertions.probe(fixed, observed))
        if ended := assertions.has_the_right_value(fixed, observed, trials.run(probe), trials.run(probe, fixed=True)):
            yield ended
