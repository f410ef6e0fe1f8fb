"""A job's calls of torch, as plain data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from repros.base.places import Place

CALLS = "function", "method", "attribute", "assignment"
CLONE = "{0}.clone() if fixed else {0}"  # as the text of `Code`
EXITS = "item", "tolist", "__float__"  # methods by which a tensor's values leave torch
OPENERS = "with", "checkpoint", "compile", "ddp"


@dataclass(frozen=True, order=True)
class Ref:
    """A tensor, among a statement's arguments."""

    number: int


@dataclass(frozen=True)
class Code:
    """An expression, with `{0}` for the first of its parts."""

    text: str
    parts: tuple[Any, ...] = ()


class Raised(NamedTuple):
    name: str  # of its class
    message: str


@dataclass(frozen=True)
class Variable:
    shape: tuple[int, ...]
    dtype: str = "float32"
    requires_grad: bool = False
    device: str = "cpu"
    name: str = "x"
    path: str = ""  # of a parameter or a buffer, as `explain` names it
    is_parameter: bool = False
    owner: str = ""  # the class of the model under DDP that holds it
    extremes: tuple[float, ...] = ()  # its least and its greatest value, or NaN: as made, and after its last write
    fill: tuple[float, ...] = ()  # as a leaf: one value, or the ends of a range. With none, any will do

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def jobs_values(self) -> list[float]:
        return [each for each in self.fill if each not in (-1, 0, 1) and math.isfinite(each)]


@dataclass(frozen=True)
class Statement:
    """Its form is one of `CALLS` or `OPENERS`, or:

    backward  from the sum of its arguments
    step      of the optimizer `function`, which holds its arguments
    code      its one argument, as a line of its own

    A checkpoint's arguments are those that it was given. DDP's are the parameters that no statement uses.
    """

    number: int
    form: str
    function: str = ""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[Ref | None, ...] = ()  # more than one are unpacked
    is_unpacked: bool = False
    base: Ref | None = None  # whose memory its outputs share
    writes: tuple[Ref, ...] = ()
    within: tuple[int, ...] = ()  # the openers' numbers, outermost first
    place: Place | None = None
    raised: Raised | None = None
    definition: str = ""  # of the job's own `autograd.Function`
    mark: str = ""  # its comment. One that has a mark is never dropped

    @cached_property
    def inputs(self) -> list[Ref]:
        return list(dict.fromkeys(each for each in atoms([self.args, *self.kwargs.values()]) if isinstance(each, Ref)))

    @property
    def results(self) -> list[Ref]:
        return [each for each in self.outputs if each]

    def with_atoms(self, change: Callable[[Any], Any]) -> Statement:
        args, base, writes = mapped((self.args, self.base, self.writes), change)
        kwargs = {name: mapped(value, change) for name, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs, base=base, writes=writes)


def code_line(text: str, *parts: Any) -> Statement:
    return Statement(0, "code", args=(Code(text, parts),))


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to all that is no container."""
    if type(value) in (tuple, list):
        return type(value)(mapped(each, change) for each in value)
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    return Code(value.text, mapped(value.parts, change)) if isinstance(value, Code) and value.parts else change(value)


def swapper(swaps: dict[Any, Any]) -> Callable[[Any], Any]:
    kinds = set(map(type, swaps))  # True is no size
    return lambda atom: swaps.get(atom, atom) if type(atom) in kinds else atom


def atoms(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found


@dataclass(frozen=True)
class Program:
    statements: tuple[Statement, ...]
    variables: Mapping[Ref, Variable]

    def __iter__(self) -> Iterator[Statement]:
        return iter(self.statements)

    @cached_property
    def by_number(self) -> dict[int, Statement]:
        return {each.number: each for each in self}

    @cached_property
    def definers(self) -> dict[Ref, Statement]:
        return {ref: each for each in self for ref in each.results}

    @cached_property
    def leaves(self) -> list[Ref]:
        return list(dict.fromkeys(ref for each in self for ref in each.inputs if ref not in self.definers))

    @property
    def marked(self) -> list[Statement]:
        return [each for each in self if each.mark]

    @property
    def unused_ref(self) -> Ref:
        return Ref(max(self.variables).number + 1)

    def of_form(self, *forms: str) -> list[Statement]:
        return [each for each in self if each.form in forms]

    def body(self, opener: int) -> list[Statement]:
        return [each for each in self if opener in each.within]

    def read_from_outside(self, opener: int) -> list[Ref]:
        """What a region reads and does not make, in the order of first use."""
        body = self.body(opener)
        made = {ref for each in body for ref in each.results}
        return list(dict.fromkeys(ref for each in body for ref in each.inputs if ref not in made))

    def storage(self, ref: Ref) -> Ref:
        """The first tensor in its memory."""
        while (definer := self.definers.get(ref)) and definer.base:
            ref = definer.base
        return ref

    def storages(self, refs: Iterable[Ref]) -> set[Ref]:
        return set(map(self.storage, refs))

    @cached_property
    def _writers(self) -> dict[Ref, list[Statement]]:
        found = defaultdict(list)
        for each in self.of_form(*CALLS):
            for storage in self.storages(each.writes):
                found[storage].append(each)
        return found

    def makers(self, ref: Ref, reader: Statement) -> list[Statement]:
        """The calls that have a part in the values that `reader` finds there."""
        writers = [each for each in self._writers.get(self.storage(ref), ()) if each.number < reader.number]
        return [*filter(None, [self.definers.get(ref)]), *writers]

    def carried(self, reader: Statement, past: int) -> list[Ref]:
        """Its inputs that have a history from before that statement."""
        made = (each for each in reader.inputs if each in self.definers and self.variables[each].requires_grad)
        return [each for each in made if self.definers[each].number < past]

    def ancestors(self, *ends: Statement) -> set[int]:
        """By their numbers, with `ends`."""
        found, pending = {each.number for each in ends}, list(ends)
        while pending:
            reader = pending.pop()
            new = {each.number: each for ref in reader.inputs for each in self.makers(ref, reader)}
            pending += [each for number, each in new.items() if number not in found]
            found.update(new)
        return found

    def with_statements(self, statements: Iterable[Statement]) -> Program:
        return Program(tuple(statements), self.variables)

    def changed(self, *new: Statement) -> Program:
        """Each takes the place of the one with its number."""
        by_number = {each.number: each for each in new}
        return self.with_statements(by_number.get(each.number, each) for each in self)

    def with_variables(self, changes: Mapping[Ref, Variable]) -> Program:
        return Program(self.statements, {**self.variables, **changes})

    def with_one_more(self, new: Statement, neighbour: Statement | None = None, before: bool = False) -> Program:
        """Next to `neighbour` and in its regions, or else as the last."""
        at = self.statements.index(neighbour) + (not before) if neighbour else len(self.statements)
        new = replace(new, number=min([0, *self.by_number]) - 1, within=neighbour.within if neighbour else ())
        return self.with_statements([*self.statements[:at], new, *self.statements[at:]])

    def with_code(self, text: str, *parts: Any, after: Statement | None = None) -> Program:
        return self.with_one_more(code_line(text, *parts), after)


@dataclass(frozen=True)
class Recording:
    """Of one Python."""

    program: Program
    rank: int
    python: str  # its path
    versions: dict[str, str]
    has_compiled: bool
