"""Find the statements of a recording that a finding's places mean, and mark them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from repros.base.places import Place
from repros.base.text import one_line
from repros.explainer.findings import Record
from repros.reduce.faults import FAILED_ASSERTION, Expected, like
from repros.reduce.program import Program, Statement

RAISES = "raises"
_MOST_BACKWARDS = 64
_LONGEST_NAME = 55


def _line(place: Place | None) -> tuple[object, ...]:
    return (place["file"], place["line"], _line(place.get("inside"))) if place else ()


def place_of(finding: Record, role: str) -> Place | None:
    return next((each for each in finding["places"] if each["role"] == role), None)


def is_named(statement: Statement, place: Place | None) -> bool:
    """By the place's operator, as `sqrt` is by SqrtBackward0."""
    names = statement.function.rpartition(".")[2], str((place or {}).get("op"))
    own, operator = (re.sub("[^a-z]", "", each.lower()) for each in names)
    return own in operator


def at(statements: Sequence[Statement], place: Place | None) -> list[Statement]:
    """Those of its operator and its module come first, and among equals the latest."""

    def rank(each: Statement) -> tuple[bool, bool]:
        return not is_named(each, place), (each.place or {}).get("module") != (place or {}).get("module")

    def is_there(each: Statement) -> bool:
        """A Function's own lines are one statement."""
        callers = [_line(caller)[:2] for caller in (place or {}).get("callers", ())]
        source = (place or {}).get("source", "").replace(" ", "")
        is_inside = each.definition and (_line(each.place)[:2] in callers or source in each.definition.replace(" ", ""))
        return bool(place and (is_inside or _line(each.place) == _line(place)))

    return sorted(filter(is_there, reversed(statements)), key=rank)


def marked(program: Program, *marks: tuple[Statement, str]) -> Program:
    """Each comment names the user's module, and never a file."""

    def comment(statement: Statement, words: str) -> str:
        module = (statement.place or {}).get("module", "")
        module = module if len(module) <= _LONGEST_NAME else module.rpartition(" ")[2].strip("()")  # its class
        return f"{words}, in {one_line(module)}" if module and statement.form not in ("ddp", "backward") else words

    return program.changed(*(replace(each, mark=comment(each, words)) for each, words in marks if words))


def backwards(program: Program) -> Iterator[tuple[Statement, set[int]]]:
    """The latest, each with its ancestors."""
    for each in reversed(program.of_form("backward")[-_MOST_BACKWARDS:]):
        yield each, program.ancestors(each)


def raiser(statements: Sequence[Statement], words: str) -> Statement | None:
    return next((each for each in reversed(statements) if each.raised and words in each.raised.message), None)


def expected(end: Statement) -> Expected:
    return like(end.raised) if end.raised else FAILED_ASSERTION


def has_history(program: Program, statement: Statement) -> bool:
    return any(program.variables[each].requires_grad for each in (*statement.results, *statement.writes))


def with_their_regions(program: Program, numbers: set[int]) -> set[int]:
    return numbers.union(*(program.by_number[each].within for each in numbers))
