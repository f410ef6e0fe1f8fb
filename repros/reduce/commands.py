"""From a command to a script: for a fault that it has, or for what two releases differ in."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from repros.base.errors import NoAnswer
from repros.base.text import listed
from repros.compare import comparison
from repros.compare.result import Difference
from repros.compare.sides import Side
from repros.explainer.findings import Record
from repros.reduce import job
from repros.reduce.leads import BY_KIND, differences
from repros.reduce.reduction import Reduced, Reduction
from repros.reduce.trials import Trials

OnFinding = Callable[[Record], object]
_UNCOMPILED = "The job shows it without torch.compile too, and was recorded that way."


def _uncompiled(side: Side) -> Side:
    """No call inside compiled code can be recorded."""
    return replace(side, variables={**side.variables, "TORCHDYNAMO_DISABLE": "1"})


def _of_the_first(recorded: job.Recorded, kinds: Sequence[str], side: Side, deadline: float) -> Reduced:
    if not recorded.findings:
        said = "The job's failure is not that of a recorded call, and it" if recorded.has_failed else "The job"
        detected = listed([each for each in kinds if each != "exception"] or kinds)
        raise NoAnswer(f"{said} showed no fault of the kinds {detected}. {recorded.how_it_went}")
    finding = recorded.findings[0]
    if not (recordings := sorted(recorded.recordings, key=lambda each: each.rank != finding["rank"])):
        raise NoAnswer(f"The job left no recording. {recorded.how_it_went}")
    with Trials(recordings[0].python, side.variables, side.folder).warm() as trials:
        return Reduction(finding, BY_KIND[finding["kind"]], trials, deadline, side.on_status).run(recordings)


def of_a_finding(side: Side, kinds: Sequence[str], steps: int | None, on_finding: OnFinding) -> Reduced:
    deadline = time.monotonic() + side.timeout
    recorded = job.record(side, kinds, steps)
    for each in recorded.findings[:1]:
        on_finding(each)
    try:
        return _of_the_first(recorded, kinds, side, deadline)
    except NoAnswer as failure:
        if not any(each.has_compiled for each in recorded.recordings):
            raise
        again = job.record(_uncompiled(side), kinds, steps)
        # The compiler may have a fault of its own, and then any other one is not the answer.
        if not (findings := [each for each in again.findings if recorded.may_be(each)]):
            raise NoAnswer(
                f"{failure}\nWithout torch.compile, which hides the calls, it showed no such fault."
            ) from None
    on_finding(findings[0])
    reduced = _of_the_first(replace(again, findings=findings), kinds, side, deadline)
    return replace(reduced, notes=[*reduced.notes, _UNCOMPILED])


def _difference(first: Side, second: Side) -> Difference:
    result = comparison.compare(first, second)
    if result.status != "differs" or not result.difference:
        raise NoAnswer(result.headline())
    return result.difference


def of_a_difference(first: Side, second: Side, on_finding: OnFinding) -> Reduced:
    deadline, difference, notes = time.monotonic() + first.timeout, _difference(first, second), []
    if difference.is_in_compiled_code:  # the compiler is to blame only if the releases agree without it
        with contextlib.suppress(NoAnswer):
            difference, notes = _difference(_uncompiled(first), _uncompiled(second)), [_UNCOMPILED]
    headline = f"results differ between {first.label} and {second.label}, {difference.where}"
    on_finding(finding := {"kind": "difference", "headline": headline, **vars(difference)})
    recordings = job.record(_uncompiled(second), (), difference.step + 1).recordings
    recordings.sort(key=lambda each: each.rank != difference.rank)
    with contextlib.ExitStack() as stack:
        old, new = (
            stack.enter_context(Trials(each.python, each.variables, each.folder).warm()) for each in (first, second)
        )
        find = differences.in_compiled_code if difference.is_in_compiled_code else differences.in_a_call
        reduced = Reduction(finding, partial(find, old=old), new, deadline, first.on_status, old).run(recordings)
    return replace(reduced, versions={"passes on": first.label} | reduced.versions, notes=[*reduced.notes, *notes])
