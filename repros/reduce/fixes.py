"""Changes that may mend a fault, each made only if the script is given `fixed`. A trial tells which one does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from repros.reduce.program import CALLS, CLONE, Code, Program, Ref, Statement, code_line, swapper

_CLONED = "if fixed:\n    {0} = {0}.clone()"
_IN_RANGE = ("{0}.float()", "{0} + 1e-6", "{0}.clamp(-50, 50)", "{0}.clamp(min=1e-6)", "{0}.clamp(-1 + 1e-6, 1 - 1e-6)")


def _given(statement: Statement, refs: list[Ref], text: str) -> Statement:
    changed = statement.with_atoms(swapper({each: Code(text, (each,)) for each in refs}))
    return replace(changed, base=statement.base, writes=statement.writes)


def _with_option(program: Program, statements: list[Statement], name: str, text: str) -> Iterator[Program]:
    if statements:
        yield program.changed(*(replace(each, kwargs={**each.kwargs, name: Code(text)}) for each in statements))


def _blocks(program: Program, function: str) -> list[Statement]:
    return [each for each in program.of_form("with") if each.function == function]


def _cloned_before_its_checkpoint(program: Program, saving: Statement, ref: Ref) -> Iterator[Program]:
    """A clone inside it would be made again, from what has been written."""
    kept = program.unused_ref
    variable = replace(program.variables[ref], name="kept", is_parameter=True)  # so the checkpoint is not passed it
    clone = Statement(0, "function", "", (Code(CLONE, (ref,)),), outputs=(kept,))
    reading = program.changed(saving.with_atoms(swapper({ref: kept}))).with_variables({kept: variable})
    for opener in [each for each in program.of_form("checkpoint") if each.number in saving.within][:1]:
        yield reading.with_one_more(clone, opener, before=True)


def not_overwritten(program: Program, saver: int, writer: int) -> Iterator[Program]:
    """The call that saves its input gets a clone, or the write does if that call saves its result."""
    saving, writing = program.by_number[saver], program.by_number[writer]
    if writing.form == "ddp":
        yield from _with_option(program, program.of_form("ddp"), "broadcast_buffers", "not fixed")
    written = program.storages(writing.writes)
    inputs = [each for each in saving.inputs if program.storage(each) in written and each not in saving.writes]
    if inputs and saving.form in CALLS:
        yield program.changed(_given(saving, inputs, CLONE))
        yield from _cloned_before_its_checkpoint(program, saving, inputs[0])
    for result in (each for each in (*saving.results, *saving.writes) if program.storage(each) in written):
        yield program.with_code(_CLONED, result, after=saving)
    has_views = any(each.base and program.storage(each.base) in written for each in program)
    if writing.form in CALLS and written and not has_views:  # as if it were out of place
        yield program.with_one_more(code_line(_CLONED, writing.writes[0]), writing, before=True)


def not_reentrant(program: Program) -> Iterator[Program]:
    reentrant = [each for each in program.of_form("checkpoint") if each.kwargs["use_reentrant"]]
    yield from _with_option(program, reentrant, "use_reentrant", "not fixed")


def retained(program: Program, backward: int) -> Iterator[Program]:
    yield from _with_option(program, [program.by_number[backward]], "retain_graph", "fixed")


def detached(program: Program, backward: int, reader: int) -> Iterator[Program]:
    """What `reader` takes over from before that backward."""
    if carried := program.carried(program.by_number[reader], backward):
        lines = (f"\n    {{{at}}} = {{{at}}}.detach()" for at in range(len(carried)))
        yield program.with_code(f"if fixed:{''.join(lines)}", *carried, after=program.by_number[backward])


def finding_unused(program: Program) -> Iterator[Program]:
    yield from _with_option(program, program.of_form("ddp"), "find_unused_parameters", "fixed")


def uncut(program: Program, cut: int) -> Iterator[Program]:
    statement = program.by_number[cut]
    if statement.form == "checkpoint":
        yield from not_reentrant(program)
    elif blocks := [each for each in _blocks(program, "torch.no_grad") if each.number in statement.within]:
        yield from _with_option(program, _blocks(program, "torch.autocast"), "cache_enabled", "not fixed")
        on = (replace(each, function="torch.set_grad_enabled", args=(Code("fixed"),)) for each in blocks)
        yield program.changed(*on)
    elif statement.function == "torch.autograd.grad":
        yield from _with_option(program, [statement], "create_graph", "fixed")
    elif len(statement.results) == 1 and program.variables[statement.results[0]].is_float:
        yield program.with_code("if fixed:\n    {0} = {1}", statement.results[0], statement.inputs[0], after=statement)


def in_range(program: Program, maker: int) -> Iterator[Program]:
    statement = program.by_number[maker]
    blocks = _blocks(program, "torch.autocast")
    yield from _with_option(program, blocks, "enabled", "not fixed")
    floats = [each for each in statement.inputs if program.variables[each].is_float and each not in statement.writes]
    are_finite = all(math.isfinite(value) for each in floats for value in program.variables[each].fill)
    for text in () if blocks or not floats else _IN_RANGE if are_finite else ["{0}.nan_to_num()"]:
        for refs in [*([each] for each in reversed(floats)), floats]:
            yield program.changed(_given(statement, refs, f"{text} if fixed else {{0}}"))
