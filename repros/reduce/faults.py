"""What it takes for a program to show the same fault as the job."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from repros.explainer.findings import Record
from repros.reduce import assertions
from repros.reduce.program import Program, Raised, Statement
from repros.reduce.script import script
from repros.reduce.trials import Trials

_SAME_LETTERS = 50


class Expected(NamedTuple):
    name: str  # of the exception's class
    pattern: str

    def __call__(self, raised: Raised | None) -> bool:
        return raised is not None and raised.name == self.name and bool(re.search(self.pattern, raised.message))

    def is_in(self, output: str) -> bool:
        """Under a process group, each line starts with the rank."""
        return bool(re.search(rf"^(\[rank0\]: )?\S*\b{self.name}: .*{self.pattern}", output, re.MULTILINE))


FAILED_ASSERTION = Expected("AssertionError", rf"(?s:.*){assertions.SAYS}")


def first_line(raised: Raised) -> str:
    return raised.message.strip().partition("\n")[0]


def exactly(raised: Raised) -> Expected:
    return Expected(raised.name, re.escape(first_line(raised)))


def like(raised: Raised) -> Expected:
    """Autograd's messages go on with shapes and versions, which change as the program shrinks."""
    return Expected(raised.name, re.escape(first_line(raised)[:_SAME_LETTERS]))


class Shown(NamedTuple):
    program: Program  # with its assertion, and its fix
    has_fix: bool


@dataclass(frozen=True)
class Fault:
    """One guess at where a recording holds it. A line of the job may stand for many statements."""

    program: Program  # with its marks
    seeds: Sequence[Statement]
    expected: Expected
    # The ways to end a program so that it shows the fault. There is none if it has lost what the fault is about.
    endings: Callable[[Program], Iterable[Program]] = lambda program: [program]
    fixes: Callable[[Program], Iterable[Program]] = lambda _: ()
    needs_fix: bool = False  # as the proof that its marks are on the cause
    needs_values: bool = False

    def _raises_too_early(self, program: Program, trials: Trials) -> bool:
        """The same error may have another cause, as when a tensor has become a leaf."""
        at = next((at for at, each in enumerate(program) if each.raised and each.mark), 0)
        before = program.with_statements(program.statements[:at])
        return at > 0 and self.expected(trials.run(script(before)).raised)

    def shown_by(self, program: Program, trials: Trials, wants_fix: bool = False) -> Shown | None:
        for ended in self.endings(program):
            if not self.expected(trials.run(script(ended)).raised) or self._raises_too_early(ended, trials):
                continue
            for fixed in self.fixes(ended) if self.needs_fix or wants_fix else ():
                text = script(fixed)
                if not trials.run(text, fixed=True).raised and self.expected(trials.run(text).raised):
                    return Shown(fixed, True)
            if not self.needs_fix:
                return Shown(ended, False)
        return None


Finder = Callable[[Program, Record, Trials], Iterator[Fault]]
