"""From two sides to a result, in as few runs as will earn it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from repros.base.errors import NoAnswer
from repros.base.text import count
from repros.compare import sketches
from repros.compare.alignment import Alignment, Pair, check_lengths
from repros.compare.closer import CERTAIN, CloserLook
from repros.compare.describing import describe
from repros.compare.origin import Origin
from repros.compare.recording import SETUP, Process
from repros.compare.result import Difference, Result
from repros.compare.sides import Side

_HOW_TO_REPEAT = (
    "Seed what the job draws there, and let no run read what an earlier one has written, such as a checkpoint."
)
_SEEDED = "The job sets no seed for torch, so both runs were given the same one."
_TIPPED = "Rounding errors that were added on purpose made about as much there, as when a ReLU tips over."
_IN_COMPILED = (
    "Compiled code is placed at its nearest module. If it draws random numbers, as for dropout, set "
    "torch._inductor.config.fallback_random = True, or it draws other ones."
)


def _drift(aligned: Alignment) -> float:
    last = {each.first.slot: each for pairs in aligned.by_step() for each in pairs if each.first.name == "parameter"}
    gap = math.hypot(*(sketches.gap(each.first.sketch, each.second.sketch) for each in last.values()))
    return gap / (math.hypot(*(each.first.sketch.size for each in last.values())) or 1)


def _notes(aligned: Alignment) -> list[str]:
    first, second = aligned.twins[0].first, aligned.twins[0].second
    notes = [] if first.steps[SETUP].is_seeded and second.steps[SETUP].is_seeded else [_SEEDED]
    if first.ranks != second.ranks:
        notes.append(f"With {first.ranks} and {second.ranks} ranks, only gradients and parameters were compared.")
    return notes


def _is_beyond_the_look(doubtful: Pair, look: CloserLook) -> bool:
    """Whether the recordings differ in a way that the closer look has not shown again, as on a fused path for eval."""
    is_forward = doubtful.first.kind == "output" and not doubtful.runs.is_half
    return look.began is None or (is_forward and doubtful.error > CERTAIN)


def _compare(first: Side, second: Side, notes: list[str]) -> tuple[Result, Sequence[Process]]:
    """Also gives one more run of the first side, if there was one."""
    labels, recorded = [first.label, second.label], Alignment(first.recorded, second.recorded)
    recorded.check(labels)
    notes += _notes(recorded)
    result = Result("same", labels, recorded.steps)
    if (start := recorded.first(lambda pair: not pair.is_same)) is None:
        return result, ()
    doubtful = recorded.first(lambda pair: not pair.is_rounding)
    # Most differences are where they first show. If that was rounding, every later step needs the look too.
    for end in dict.fromkeys(
        [doubtful.first.step + doubtful.runs.earlier, recorded.steps] if doubtful else [start.step]
    ):
        with contextlib.closing(CloserLook(first, second, recorded, start, max(end, 0))) as look:
            difference = look.difference()
        if doubtful and not difference and look.ran_out_at is None and _is_beyond_the_look(doubtful, look):
            difference = describe(Origin(doubtful.first, doubtful.second), [doubtful], labels, 0.0)
        if difference:
            return replace(result, status="differs", difference=difference), look.leader
        if look.ran_out_at is not None:
            break
    if doubtful and look.ran_out_at is not None:
        _note_lack_of_room(result, look.ran_out_at, doubtful, first, notes)
    if pair := look.tipped:
        what = f"the {pair.first.kind} of {pair.slot.name}" if pair.slot else f"the {pair.first.kind}"
        notes.append(f"In step {pair.step}, the error in {what} was {pair.error:.1e}. {_TIPPED}")
    began = look.began or describe(Origin(start.first, start.second), [start], labels, start.error)
    return replace(
        result, status="rounding", began=began, rounding=look.rounding or start.error, drift=_drift(recorded)
    ), ()


def _note_lack_of_room(result: Result, step: int, doubtful: Pair, side: Side, notes: list[str]) -> None:
    why = f"the tensors of step {step} did not fit in {side.folder.parent}. Set TMPDIR to a larger disk"
    if step <= doubtful.step:
        raise NoAnswer(
            f"The runs drift apart in step {doubtful.step}, and whether that is rounding is not known: {why}."
        )
    notes.append(f"Only {step} of {count(result.steps, 'step')} were judged, as {why}.")
    result.steps = step


def _own_difference(side: Side, again: Sequence[Process], step: int) -> Difference | None:
    """The side against itself, if `again` is far enough from its recording, up to that step, to call for that."""
    if Alignment(side.recorded, again).first(lambda pair: pair.step <= step and not pair.is_rounding) is None:
        return None
    other = replace(side, label=f"{side.label} again")
    vars(other)["recorded"] = again
    difference = _compare(side, other, [])[0].difference
    return difference if difference and difference.step <= step else None


def _blameless(result: Result, side: Side, own: Difference) -> Result:
    error = f"{side.label} does not repeat itself, so neither side is blamed. Two runs of it part {own.when}."
    return replace(result, status="error", difference=own, repeats=False, error=error)


def _compare_with_care(first: Side, second: Side, notes: list[str], is_one_job: bool) -> Result:
    result, first_again = _compare(first, second, notes)
    if not (difference := result.difference):
        check_lengths([first.recorded, second.recorded], result.sides)
        return replace(result, repeats=is_one_job or None)
    if is_one_job:
        return replace(result, repeats=False)
    if own := _own_difference(first, first_again, difference.step):
        return _blameless(result, first, own)
    # This run also replaces any file that the second side wrote while it followed the first.
    if own := _own_difference(second, second.run("checking that it repeats"), difference.step):
        return _blameless(result, second, own)
    notes += [_IN_COMPILED] if difference.is_in_compiled_code else []
    return replace(result, repeats=True)


def failed(error: NoAnswer, labels: list[str]) -> Result:
    return Result("error", labels, error=str(error))


def compare(first: Side, second: Side, is_one_job: bool = False) -> Result:
    """With `is_one_job`, the question is whether it repeats."""
    notes: list[str] = []
    try:
        result = _compare_with_care(first, second, notes, is_one_job)
    except NoAnswer as error:
        result = failed(error, [first.label, second.label])
    return replace(result, notes=notes + [_HOW_TO_REPEAT] * (result.repeats is False))


def agree(first: Side, second: Side) -> bool:
    """Whether their recordings alone show that."""
    return Alignment(first.recorded, second.recorded).first(lambda pair: not pair.is_rounding) is None
