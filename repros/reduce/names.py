"""Give each tensor of a script a name of its own, after the job's."""

from __future__ import annotations

import builtins
import itertools
import keyword
import re

from repros.reduce.program import CALLS, Program, Ref, Statement, Variable

_OURS = "F checkpoint copy dist fixed got math nn observed given optimizer right self sys torch training forward module"
_RESERVED = frozenset({*_OURS.split(), *keyword.kwlist, *dir(builtins)})
_LONGEST = 30


def _is_inlined(program: Program, statement: Statement) -> bool:
    """Whether it is a view that had no name in the job, and that only the next call reads."""
    if not statement.base or statement.mark or statement.writes or statement.is_unpacked or not statement.results:
        return False
    readers = [each for each in program if statement.results[0] in each.inputs]
    is_next = readers == [*program.statements[program.statements.index(statement) + 1 :][:1]]
    is_plain = all(each.form in CALLS and each.within == statement.within for each in readers)
    return bool(readers) and is_next and is_plain and program.variables[statement.results[0]].name.endswith("out")


class Names:
    def __init__(self, program: Program) -> None:
        self._taken = set(_RESERVED)
        self.inlined = {each.results[0]: each for each in program if _is_inlined(program, each)}
        read = {ref for each in program for ref in each.inputs} - self.inlined.keys()
        self.of: dict[Ref, str] = {
            ref: self.new(program.variables[ref].name) for ref in program.definers if ref in read
        }
        self.of |= {ref: self.new(self._for_a_leaf(program.variables[ref])) for ref in program.leaves}

    def _for_a_leaf(self, variable: Variable) -> str:
        """Its own name may be taken by what the same line has made in another layer."""
        if variable.path or variable.name not in {"out", "x", *self._taken}:
            return variable.name
        plain = "xyz" if variable.is_float else ["mask" if variable.dtype == "bool" else "index"]
        return next((each for each in plain if each not in self._taken), plain[0])

    def new(self, wanted: str) -> str:
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).strip("_")[-_LONGEST:].lstrip("0123456789_") or "x"
        numbered = (f"{stem}{'_' * stem[-1].isdecimal()}{number}" for number in itertools.count(2))
        first = f"{stem}_" if stem in _RESERVED else stem
        name = next(each for each in itertools.chain([first], numbered) if each not in self._taken)
        self._taken.add(name)
        return name
