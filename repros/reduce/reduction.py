"""From a recording and a finding to a script that has shown the fault in a fresh process."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from repros.base.errors import NoAnswer
from repros.base.text import count, last_part, listed
from repros.explainer.findings import Record
from repros.reduce import search
from repros.reduce.faults import Fault, Finder, Shown
from repros.reduce.leads.no_gradient import with_only_the_unused
from repros.reduce.names import Names
from repros.reduce.program import Program, Recording
from repros.reduce.script import script
from repros.reduce.trials import Trials

SIGNATURE = "Reduced from a training job by repros"
MOST_LINES = 40
_LIMITS = "See the limits in docs/reduce.md."
_MOST_FAULTS, _LEAST_STARTS, _MOST_STARTS, _MOST_CHECKED = 12, 20, 1000, 3


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Reduced:
    text: str
    output: str  # of its fresh run
    has_fix: bool
    values: dict[str, list[float]]  # of the job's, by the tensor's name
    calls: int  # that were recorded
    trials: int
    versions: dict[str, str]
    notes: list[str] = field(default_factory=list)


def _jobs_values(program: Program) -> dict[str, list[float]]:
    names = Names(program).of
    return {names[each]: values for each in program.leaves if (values := program.variables[each].jobs_values)}


@dataclass
class Reduction:
    """For a difference, `old` are the trials of the release whose values are taken as right."""

    finding: Record
    find: Finder
    trials: Trials
    deadline: float
    on_status: Callable[[str], object]
    old: Trials | None = None

    def _faults(self, recording: Recording) -> list[Fault]:
        facts = with_only_the_unused(recording.program, self.finding), self.finding, self.trials
        return list(itertools.islice(self.find(*facts), _MOST_FAULTS))

    def _shows(self, fault: Fault, program: Program) -> bool:
        if time.monotonic() > self.deadline:
            raise _OutOfTime
        return fault.shown_by(program, self.trials) is not None

    def _starts(self, faults: Sequence[Fault]) -> Iterator[tuple[Fault, Program]]:
        """The smallest of each come first."""
        for programs in itertools.zip_longest(*(search.surroundings(each.program, each.seeds) for each in faults)):
            for fault, program in zip(faults, programs, strict=True):
                if program:
                    yield from (
                        (fault, each) for each in (search.fillings(program) if fault.needs_values else [program])
                    )

    def _text(self, shown: Shown, recording: Recording) -> str:
        headline = self.finding["headline"]
        values = [f"{name} ({' to '.join(map(str, each))})" for name, each in _jobs_values(shown.program).items()]
        facts = [f"{SIGNATURE}, on torch {recording.versions['torch']}."]
        facts += ["With the argument `fixed`, it passes."] * shown.has_fix
        facts += ["On the first of those releases it passes."] * (self.old is not None)
        facts += [f"The fault needs these values, which come from the job: {listed(values)}."] * bool(values)
        return script(shown.program, [f"{headline[0].upper()}{headline[1:]}.", " ".join(facts)])

    def _checked(self, fault: Fault, program: Program, recording: Recording) -> Reduced | str:
        """Or else what went wrong."""
        shown = fault.shown_by(program, self.trials, wants_fix=True)
        assert shown  # trials are remembered
        text = self._text(shown, recording)
        failed = self.trials.fresh(text)
        if not (failed.code and fault.expected.is_in(failed.output)):
            return f"did not show it in a fresh process: {last_part(failed.output.strip(), 300) or 'it passed'}"
        if shown.has_fix and self.trials.fresh(text, fixed=True).code != 0:
            return "did not pass in a fresh process when it was given `fixed`"
        if self.old is not None and self.old.fresh(text).code != 0:
            return "did not pass in a fresh process on the first release"
        facts = _jobs_values(shown.program), len(recording.program.statements), len(self.trials), recording.versions
        return Reduced(text, failed.output, shown.has_fix, *facts)

    def _found(self, faults: Sequence[Fault]) -> Iterator[tuple[Fault, Program]]:
        """Ever smaller programs that show one of them."""
        starts = itertools.islice(self._starts(faults), _MOST_STARTS)
        # The likeliest are tried even if the job has taken all the time.
        first = (each for each in itertools.islice(starts, _LEAST_STARTS) if each[0].shown_by(each[1], self.trials))
        for fault, start in itertools.islice(
            itertools.chain(first, (each for each in starts if self._shows(*each))), 1
        ):
            for program in itertools.chain([start], search.shrinking(start, partial(self._shows, fault))):
                self.on_status(f"{count(len(program.statements), 'statement')} left")
                yield fault, program

    def _of(self, recording: Recording, faults: Sequence[Fault], has_ranks: bool) -> Reduced:
        found: list[tuple[Fault, Program]] = []
        notes = []
        try:
            found.extend(self._found(faults))  # it keeps what came before an exception
        except _OutOfTime:
            notes.append("The time ran out, so the script may not be the smallest. Raise --timeout.")
        if not found:
            tried = f"None of {count(len(self.trials), 'script')} that were made from the job's calls showed it"
            limits = "A script has one rank, and the fault may need two. " * has_ranks + _LIMITS
            raise NoAnswer(f"{tried} in time. Raise --timeout." if notes else f"{tried}. {limits}")
        self.on_status("checking the script in a fresh process")
        for fault, program in found[: -_MOST_CHECKED - 1 : -1]:
            if isinstance(reduced := self._checked(fault, program, recording), Reduced):
                if (lines := reduced.text.count("\n")) > MOST_LINES:
                    notes.append(f"It has {lines} lines, and no shorter one was found.")
                return replace(reduced, notes=notes)
        raise NoAnswer(f"A script of {count(len(program.statements), 'statement')} showed it in a fork, but {reduced}.")

    def run(self, recordings: Sequence[Recording]) -> Reduced:
        for recording in recordings:
            if faults := self._faults(recording):
                return self._of(recording, faults, any(each.rank for each in recordings))
        calls = count(sum(len(each.program.statements) for each in recordings), "call")
        raise NoAnswer(f"Its lines are not among the {calls} of torch's that were recorded. {_LIMITS}")
