"""Find the statements in which two releases differ. `trials` are those of the release that has changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from repros.explainer.findings import Record
from repros.reduce import assertions, edits
from repros.reduce.assertions import Observed
from repros.reduce.faults import FAILED_ASSERTION, Fault
from repros.reduce.leads import locating
from repros.reduce.program import CALLS, Program, Statement
from repros.reduce.script import script
from repros.reduce.trials import Trials

_BACKENDS: list[dict[str, str]] = [{"backend": "aot_eager"}, {}]  # the quicker one first, which also says more


def _against(old: Trials, trials: Trials, program: Program, observed: Sequence[Observed]) -> Iterator[Program]:
    probe = script(assertions.probe(program, observed))
    if ended := assertions.has_the_right_value(program, observed, trials.run(probe), old.run(probe)):
        yield ended


def _words(finding: Record) -> str:
    return "its gradient differs" if finding["phase"] == "backward" else "differs"


def in_a_call(program: Program, finding: Record, trials: Trials, old: Trials) -> Iterator[Fault]:
    is_backward, backwards = finding["phase"] == "backward", list(locating.backwards(program))

    def endings(number: int, program: Program) -> Iterator[Program]:
        statement = program.by_number[number]
        observed = assertions.trained(program, [statement]) if is_backward else assertions.results(statement)
        return _against(old, trials, program, observed)

    place = locating.place_of(finding, "first") or locating.place_of(finding, "second")
    for each in locating.at(program.of_form(*CALLS, "step"), place):
        seeds = [end for end, ancestors in backwards if is_backward and each.number in ancestors][-1:]
        if seeds or not is_backward:
            marked = locating.marked(program, (each, _words(finding)))
            yield Fault(marked, [each, *seeds], FAILED_ASSERTION, partial(endings, each.number), needs_values=True)


def in_compiled_code(program: Program, finding: Record, trials: Trials, old: Trials) -> Iterator[Fault]:
    """The recording is of the job without torch.compile. In a script, all that comes before backward is compiled."""

    def endings(options: dict[str, str], program: Program) -> Iterator[Program]:
        if program.of_form("backward") and program.of_form(*CALLS):
            *forward, end = program.statements
            opener = Statement(end.number + 1, "compile", kwargs=options, mark=_words(finding))
            inside = (replace(each, within=(opener.number, *each.within)) for each in forward)
            observed = [*(Observed(each, False) for each in end.args), *assertions.trained(program, [end])]
            yield from _against(old, trials, program.with_statements([opener, *inside, end]), observed)

    for end, ancestors in itertools.islice(locating.backwards(program), 1):
        calls = [each for each in program.of_form(*CALLS) if each.number in ancestors]
        blocks = {each.number for each in program.of_form("with")}
        step = edits.without(program, program.by_number.keys() - ancestors - blocks)
        # All before the last layer whose gradient differs may only have been handed the error.
        last = finding["parameters"][-1:]
        seeds = [each for each in calls if any(program.variables[ref].path in last for ref in each.inputs)] or calls
        for options in _BACKENDS:
            yield Fault(step, [*seeds[-1:], end], FAILED_ASSERTION, partial(endings, options))
