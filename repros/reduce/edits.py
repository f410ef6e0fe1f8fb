"""Ways to make a program smaller. They know nothing of faults, and any of them may lose one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from repros.reduce.program import CALLS, OPENERS, Program, Ref, Statement, atoms, swapper

_SMALL = 2  # a size. At 1, broadcasting and statistics no longer show
_TINY = 1e-6
_KEPT = "use_reentrant", "lr", "training"  # without them it would be another call, at least on some releases


def _roots_left(program: Program, backward: Statement, dropped: Collection[int]) -> tuple[Ref, ...]:
    """What the kept statements have handed on towards the loss."""
    roots: dict[Ref, None] = {}
    pending, seen = [backward], {backward.number}
    while pending:
        reader = pending.pop()
        for ref in reader.inputs:
            makers = program.makers(ref, reader)
            if (reader is backward or reader.number in dropped) and any(each.number not in dropped for each in makers):
                roots[ref] = None
            pending += [each for each in makers if each.number not in seen]
            seen.update(each.number for each in makers)
    return tuple(sorted([each for each in roots if program.variables[each].is_float] or roots))


def _needed(program: Program) -> set[int]:
    needed = {each.number for each in program if each.mark or each.form == "ddp"}
    needed |= {each.number for each in program.of_form("backward") if each.args}
    refs, storages, size = set[Ref](), set[Ref](), -1
    while size < (size := len(needed) + len(storages)):  # a write may come after the statement that makes it matter
        for each in reversed(program.statements):
            if each.number in needed or refs.intersection(each.results) or storages & program.storages(each.writes):
                own = () if each.form == "step" else (*each.inputs, *each.results)
                needed.update([each.number, *each.within])
                refs.update(own)
                storages |= program.storages(own)
    return needed


def pruned(program: Program) -> Program:
    """Without what has no effect on a marked statement or a backward."""
    needed = _needed(program)
    kept = [each for each in program if each.number in needed]
    used = {ref for each in kept if each.form != "step" for ref in (*each.inputs, *each.results)}
    statements = []
    for each in kept:
        args = tuple(filter(used.__contains__, each.args)) if each.form == "step" else each.args
        statements.append(replace(each, args=args, writes=tuple(filter(used.__contains__, each.writes))))
    return Program(tuple(statements), {ref: program.variables[ref] for ref in sorted(used)})


def without(program: Program, dropped: Collection[int]) -> Program:
    """Their results become leaves, their regions' statements stay, and backward starts from what is left."""
    statements = []
    for each in (each for each in program if each.number not in dropped):
        args = _roots_left(program, each, dropped) if each.form == "backward" else each.args
        statements.append(replace(each, args=args, within=tuple(at for at in each.within if at not in dropped)))
    return pruned(program.with_statements(statements))


def _long_numbers(program: Program) -> list[float]:
    """Among the arguments. One may have been computed from the user's data."""
    given = atoms([[each.args, *each.kwargs.values()] for each in program])
    return [each for each in given if type(each) is float and math.isfinite(each) and each != _rounded(each, 3)]


def cost(program: Program) -> tuple[int, ...]:
    """What to make small, the most important first."""
    leaves = [program.variables[each] for each in program.leaves]
    values = [value for each in leaves for value in each.jobs_values]
    return (
        len(program.statements) + len(leaves),
        sum(each.function != "clone" and bool(each.definition) + 1 for each in program),
        len(values),
        sum(len(atoms([each.args, *each.kwargs.values()])) for each in program),
        sum(each.elements for each in leaves),
        sum(len(each.shape) + len(each.fill) + each.requires_grad + (each.dtype != "float32") for each in leaves),
        sum(len(repr(each).strip("-0.")) for each in (*values, *_long_numbers(program))),
    )


def _bypassed(program: Program, statement: Statement) -> Iterator[Program]:
    """Its readers take one of its inputs instead."""
    others = [each for each in program if each is not statement]
    inputs = [each for each in statement.inputs if not program.variables[each].is_parameter] or statement.inputs
    for ref in inputs[:2] if statement.results else ():
        swaps = dict.fromkeys(statement.results, ref)
        yield program.with_statements(each.with_atoms(swapper(swaps)) for each in others)


def as_a_clone(program: Program, ref: Ref) -> Program:
    """For a tensor that is written to, and so only has to be no leaf."""
    definer, leaf = program.definers[ref], program.unused_ref
    clone = Statement(definer.number, "method", "clone", (leaf,), outputs=(ref,), within=definer.within)
    return program.changed(clone).with_variables({leaf: replace(program.variables[ref], name="x")})


def written_with_history(program: Program, writers: Iterable[Statement]) -> list[Ref]:
    written = sorted(program.storages(ref for each in writers for ref in each.writes))
    return [each for each in written if each in program.definers and program.variables[each].requires_grad]


def _shorter_lists(statement: Statement) -> Iterator[Statement]:
    """Lists of one length go together, as those of a foreach call must."""
    lengths = [len(each) if isinstance(each, list | tuple) else 0 for each in statement.args]
    for length in sorted(set(lengths) - {0, 1}):
        for part in (slice(length // 2), slice(length // 2, None)):
            args = (each[part] if own == length else each for each, own in zip(statement.args, lengths, strict=True))
            yield replace(statement, args=tuple(args))


def _fewer_arguments(program: Program, statement: Statement) -> Iterator[Statement]:
    args, kwargs = statement.args, statement.kwargs
    if statement.form == "with":
        return
    optional = [name for name in kwargs if name not in _KEPT]
    for gone in [optional] * (len(optional) > 1) + [[name] for name in optional]:
        yield replace(statement, kwargs={name: value for name, value in kwargs.items() if name not in gone})
    if statement.form in CALLS and not (statement.mark and statement.form == "method"):  # the user will look for it
        yield from (replace(statement, args=args[:length]) for length in range(1, len(args)))
    in_use = {ref for each in program.body(statement.number) for ref in each.inputs}
    for at, value in enumerate(args):
        before, after = args[:at], args[at + 1 :]
        if statement.form not in CALLS:
            yield from [] if in_use.intersection(atoms(value)) else [replace(statement, args=before + after)]
        elif any(isinstance(each, Ref) for each in atoms(value)) and at and statement.form == "function":
            yield replace(statement, args=(*before, None, *after))
    yield from _shorter_lists(statement) if statement.form == "function" else ()


def resized(program: Program, sizes: dict[int, int], in_arguments: bool = True) -> Program:
    """Each size is replaced wherever it stands, so that shapes still fit each other."""
    swap = swapper(sizes)
    variables = {ref: replace(each, shape=tuple(map(swap, each.shape))) for ref, each in program.variables.items()}
    return Program(tuple(each.with_atoms(swap) if in_arguments else each for each in program), variables)


def large_sizes(program: Program) -> dict[int, int]:
    """Each with the size to try in its place. One stays if it is also a value, as when an index is off by one."""
    leaves = [program.variables[each] for each in program.leaves]
    sizes = {size for each in leaves for size in each.shape if size > _SMALL}
    sizes.difference_update(value for each in leaves if not each.is_float for value in each.fill)
    return dict.fromkeys(sorted(sizes, reverse=True), _SMALL)


def _smaller_shapes(program: Program) -> Iterator[Program]:
    sizes = large_sizes(program)
    alone = [{size: small} for size in sizes for small in (_SMALL, max(size // 2, _SMALL))]
    with_multiples = [{size * times: _SMALL * times for times in range(1, 5)} for size in sizes]  # as of gates
    for swaps in [sizes, *alone, *with_multiples]:
        yield resized(program, swaps)
        yield resized(program, swaps, in_arguments=False)
    leaves = {ref: program.variables[ref] for ref in program.leaves}
    for rank in sorted({len(each.shape) for each in leaves.values()} - {0, 1, 2}, reverse=True):
        for part in (slice(1, None), slice(-1)):
            own = {ref: each for ref, each in leaves.items() if len(each.shape) == rank}
            yield program.with_variables({ref: replace(each, shape=each.shape[part]) for ref, each in own.items()})
    for ref, each in leaves.items():
        for at in (at for at, size in enumerate(each.shape) if size in sizes):
            shape = *each.shape[:at], _SMALL, *each.shape[at + 1 :]
            yield program.with_variables({ref: replace(each, shape=shape)})


def _rounded(value: float, digits: int) -> float:
    return type(value)(float(f"{value:.{digits}g}")) if math.isfinite(value) else value


def _plainer_leaves(program: Program) -> Iterator[Program]:
    leaves = {ref: program.variables[ref] for ref in program.leaves}
    wide = program.with_variables(
        {ref: replace(each, dtype="float32") for ref, each in leaves.items() if each.is_float}
    )
    yield without(wide, {each.number for each in program if each.function == "torch.autocast"})
    for ref, each in leaves.items():
        # On the other side of 0, as for an index or a logarithm, it would be another fault.
        signs = [(0 if abs(value) < _TINY else 1 if value > 0 else -1,) for value in each.jobs_values]
        fills = [(), *signs, *((value,) for value in each.fill)] if each.fill else []
        fills += [tuple(_rounded(value, digits) for value in each.fill) for digits in (1, 2, 4) if each.fill]
        for plainer in (
            *(replace(each, fill=fill) for fill in fills),
            replace(each, requires_grad=each.requires_grad and each.is_parameter),
        ):
            yield program.with_variables({ref: plainer})


def _all_edits(program: Program) -> Iterator[Program]:
    yield from _smaller_shapes(program)
    for each in program:
        if not each.mark and each.form not in OPENERS:
            yield from _bypassed(program, each)
        yield from map(program.changed, _fewer_arguments(program, each))
    yield from (
        as_a_clone(program, each) for each in written_with_history(program, program) if not program.definers[each].mark
    )
    yield from _plainer_leaves(program)
    for value, digits in itertools.product(_long_numbers(program), (1, 2, 3)):
        if (short := _rounded(value, digits)) != 1:  # as a factor, that would read as no change
            yield program.with_statements(each.with_atoms(swapper({value: short})) for each in program)


def _empty_slices(program: Program) -> int:
    """A write to one still moves the version, but no reader would believe it."""
    found = 0
    for each in (each for each in program if each.function in ("__getitem__", "__setitem__") and each.args[1:]):
        index = each.args[1] if isinstance(each.args[1], tuple) else each.args[1:2]
        plain = itertools.takewhile(lambda part: part is not Ellipsis, (part for part in index if part is not None))
        for part, size in zip(plain, program.variables[each.args[0]].shape, strict=False):
            if isinstance(part, slice) and not any(isinstance(end, Ref) for end in atoms(part)):
                found += not range(size)[part]
    return found


def simpler(program: Program) -> Iterator[Program]:
    """Those that are one edit away, other than by dropping statements, and cost less."""
    edited, own, empty = map(pruned, _all_edits(program)), cost(program), _empty_slices(program)
    return (each for each in edited if cost(each) < own and _empty_slices(each) <= empty)
