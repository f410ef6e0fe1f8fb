"""Give each tensor of a script a name of its own, after the job's."""

from __future__ import annotations

import builtins
import itertools
import keyword
import re

from repros.reduce.program import Program, Ref, Variable

_OURS = "F checkpoint dist fixed got nn observed given optimizer right self sys torch training forward module"
_RESERVED = frozenset({*_OURS.split(), *keyword.kwlist, *dir(builtins)})
_LONGEST = 30


class Names:
    def __init__(self, program: Program) -> None:
        self._taken = set(_RESERVED)
        read = {ref for each in program for ref in each.inputs}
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
