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
from repros.compare.result import Result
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


def _compare(first: Side, second: Side, notes: list[str], is_one_job: bool) -> tuple[Result, CloserLook | None]:
    labels, recorded = [first.label, second.label], Alignment(first.recorded, second.recorded)
    recorded.check(labels)
    notes += _notes(recorded)
    result = Result("same", labels, recorded.steps)
    if (start := recorded.first(lambda pair: not pair.is_same)) is None:
        return result, None
    doubtful = recorded.first(lambda pair: not pair.is_rounding)
    # Most differences are where they first show. If that was rounding, every later step needs the look too.
    for end in dict.fromkeys(
        [doubtful.first.step + doubtful.runs.earlier, recorded.steps] if doubtful else [start.step]
    ):
        with contextlib.closing(CloserLook(first, second, recorded, start, max(end, 0), is_one_job)) as look:
            difference = look.difference()
        if doubtful and not difference and look.ran_out_at is None and _is_beyond_the_look(doubtful, look):
            difference = describe(Origin(doubtful.first, doubtful.second), [doubtful], labels, 0.0)
        if difference:
            return replace(result, status="differs", difference=difference), look
        if look.ran_out_at is not None:
            break
    if doubtful and look.ran_out_at is not None:
        _note_lack_of_room(result, look.ran_out_at, doubtful, first, notes)
    began = look.began or describe(Origin(start.first, start.second), [start], labels, start.error)
    return replace(
        result, status="rounding", began=began, rounding=look.rounding or start.error, drift=_drift(recorded)
    ), look


def _note_lack_of_room(result: Result, step: int, doubtful: Pair, side: Side, notes: list[str]) -> None:
    why = f"the tensors of step {step} did not fit in {side.folder.parent}. Set TMPDIR to a larger disk"
    if step <= doubtful.step:
        raise NoAnswer(
            f"The runs drift apart in step {doubtful.step}, and whether that is rounding is not known: {why}."
        )
    notes.append(f"Only {step} of {count(result.steps, 'step')} were judged, as {why}.")
    result.steps = step


def _tipped_note(pair: Pair) -> str:
    what = f"the {pair.first.kind} of {pair.slot.name}" if pair.slot else f"the {pair.first.kind}"
    return f"In step {pair.step}, the error in {what} was {pair.error:.1e}. {_TIPPED}"


def _strays(side: Side, again: Sequence[Process], step: int) -> bool:
    """Whether that run parts from the side's recording, up to that step."""
    return bool(Alignment(side.recorded, again).first(lambda pair: pair.step <= step and not pair.is_rounding))


def _unsteady(result: Result, side: Side, step: int) -> Result | None:
    """What to say instead, if the side parts from itself by that step."""
    if not _strays(side, again := side.run("checking that it repeats"), step):
        return None
    other = replace(side, label=f"{side.label} again")
    vars(other)["recorded"] = again
    own = _compare(side, other, [], is_one_job=True)[0].difference
    if not own or own.step > step:
        return None
    error = f"{side.label} does not repeat itself, so neither side is blamed. Two runs of it part {own.when}."
    return Result("error", result.sides, result.steps, own, repeats=False, error=error)


def _blameless(result: Result, look: CloserLook, first: Side, second: Side) -> Result | None:
    """If the result rests on a side that does not repeat itself."""
    step = result.difference.step if result.difference else None
    until = result.steps if look.has_nudged else step
    # The leader saves a run if it agrees. It proves nothing if not, as a closer look turns off some fused paths.
    if until is not None and _strays(first, look.leader, until) and (instead := _unsteady(result, first, until)):
        return instead
    # This run also replaces any file that the second side wrote while it followed the first.
    return None if step is None else _unsteady(result, second, step)


def _compare_with_care(first: Side, second: Side, notes: list[str], is_one_job: bool) -> Result:
    result, look = _compare(first, second, notes, is_one_job)
    if look and not is_one_job and (instead := _blameless(result, look, first, second)):
        return instead
    if not (difference := result.difference):
        check_lengths([first.recorded, second.recorded], result.sides)
        notes += [_tipped_note(look.tipped)] if look and look.tipped else []
        return replace(result, repeats=is_one_job or None)
    notes += [_IN_COMPILED] if difference.is_in_compiled_code and not is_one_job else []
    return replace(result, repeats=not is_one_job)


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
