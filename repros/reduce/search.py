"""Find a small program for which something holds. Nothing here runs one."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from repros.reduce import edits
from repros.reduce.program import Program, Ref, Statement, Variable

Shows = Callable[[Program], bool]
_RADII = 0, 1, 2, 3, 5, 8, 16, 32, 64
_LARGE, _TOO_LARGE = 5e7, 1e9  # elements in all leaves
_MOST_FILLED_ALONE = 4


def _with_what_they_need(program: Program, numbers: set[int]) -> set[int]:
    """Their regions, and the views through which they reach a memory that others reach too."""
    found, pending = set(numbers), list(numbers)
    while pending:
        statement = program.by_number[pending.pop()]
        views = [each.number for each in map(program.definers.get, statement.inputs) if each and each.base]
        pending += (new := {*statement.within, *views} - found)
        found |= new
    return found


def _neighbours(program: Program, relevant: set[int]) -> dict[int, set[int]]:
    found: dict[int, set[int]] = defaultdict(set)
    last_reader: dict[Ref, int] = {}
    for each in (each for each in program if each.number in relevant and each.form != "backward"):
        others = [maker.number for ref in each.inputs for maker in program.makers(ref, each)]
        others += [last_reader[ref] for ref in each.inputs if ref in last_reader]
        for other in [*others, *(at for at in each.within if program.by_number[at].form == "checkpoint")]:
            found[each.number].add(other)
            found[other].add(each.number)
        last_reader |= dict.fromkeys(each.inputs, each.number)
    return found


def _only(program: Program, kept: set[int]) -> Program:
    for ref in edits.written_with_history(program, map(program.by_number.__getitem__, kept)):
        if (number := program.definers[ref].number) not in kept:
            program, kept = edits.as_a_clone(program, ref), kept | {number}
    return edits.without(program, program.by_number.keys() - kept)


def surroundings(program: Program, seeds: Sequence[Statement]) -> Iterator[Program]:
    """The seeds alone, then with more and more of the statements near them, and last with all that leads to them.

    Most faults need only the first, so the time that a search takes hardly grows with the model.
    """
    relevant = program.ancestors(*seeds)
    neighbours, near, tried = _neighbours(program, relevant), {each.number for each in seeds}, 0
    for radius in range(_RADII[-1] + 2):
        near = near if radius <= _RADII[-1] else near | relevant
        if (radius in _RADII or radius > _RADII[-1]) and len(kept := _with_what_they_need(program, near)) > tried:
            tried, part = len(kept), _only(program, kept)
            elements = sum(part.variables[each].elements for each in part.leaves)
            yield from [edits.resized(part, edits.large_sizes(part))] if elements > _LARGE else []
            yield from [part] if elements < _TOO_LARGE else []
        near = near.union(*(neighbours[each] for each in near))


def _fills(variable: Variable) -> list[tuple[float, ...]]:
    """Each of its extremes, the ranges between them, and last 0 if that lies in one."""
    ends = (variable.extremes * 2)[:4]
    has_zero = not ends or min(ends) <= 0 <= max(ends)
    return [*(ends[at : at + 1] for at in range(4)), ends[:2], ends[2:], (0,) * has_zero]


def _choices(leaves: Mapping[Ref, Variable]) -> Iterator[dict[Ref, int]]:
    """Which leaves to fill, each with its place in `_fills`. Weights seldom need values."""
    data = [ref for ref, each in leaves.items() if not each.is_parameter]
    few = data if len(data) <= _MOST_FILLED_ALONE else []
    yield {}
    for at in range(len(_fills(Variable(())))):
        yield from (dict.fromkeys(group, at) for group in (*([ref] for ref in few), data, leaves))
    for least_or_greatest in itertools.product((0, 1), repeat=len(few)):
        yield dict(zip(few, least_or_greatest, strict=True))


def fillings(program: Program) -> Iterator[Program]:
    """With values that a fault may need, and that the job had."""
    leaves = {ref: program.variables[ref] for ref in program.leaves}
    fills = {ref: _fills(each) for ref, each in leaves.items()}
    chosen = (tuple((ref, fills[ref][at]) for ref, at in each.items() if fills[ref][at]) for each in _choices(leaves))
    for each in dict.fromkeys(chosen):
        yield program.with_variables({ref: replace(leaves[ref], fill=fill) for ref, fill in each})


def _with_fewer_statements(program: Program, shows: Shows) -> Iterator[Program]:
    """It drops halves, then quarters, and so on, each from the end."""
    size = len(program.statements)
    while size:
        free = [each.number for each in reversed(program.statements) if not each.mark]
        for at in range(0, len(free), size):
            if dropped := set(free[at : at + size]) & program.by_number.keys():
                smaller = edits.without(program, dropped)
                if edits.cost(smaller) < edits.cost(program) and shows(smaller):
                    yield (program := smaller)
        size = size // 2


def shrinking(program: Program, shows: Shows) -> Iterator[Program]:
    """Ever smaller programs for which `shows` holds. No single edit improves the last."""
    while True:
        before = program
        for program in _with_fewer_statements(before, shows):
            yield program
        while smaller := next(filter(shows, edits.simpler(program)), None):
            yield (program := smaller)
        if program is before:
            return
