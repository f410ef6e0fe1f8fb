"""Which cases fail with the message in a pasted log."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from repros.base import files
from repros.base.messages import IN_PLACE
from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN, within
from repros.harness.case import Case, Fails, Variant
from repros.harness.signatures import Crashes, Overwritten, Raises, Signature
from repros.suite.match import logs

SIZE_LIMIT = 16 * files.MIB
_SHORTEST_PHRASE = 20
# A score, and the reason for it.
_SYMPTOM = 15, "a message that it can lead to"
_WARNING = 24, "the same warning"  # it separates cases that go on to raise the same error
_VIEWS = ("AsStrided", "T", "Transpose", "Permute", "View", "Slice", "Select", "Squeeze", "Unsqueeze", "ReshapeAlias")


@dataclass(frozen=True)
class Match:
    case: Case
    variant: Variant
    score: int
    reason: str
    can_explain: bool  # `repros explain` finds this failure
    is_absent: bool  # the torch in the log does not have it


def _family(error: Overwritten) -> str:
    """What kind of tensor a version error is about. Its exact shape, dtype and device say little."""
    if error.node is None and (len(error.shape) <= 1 or "Long" in str(error.dtype)):
        return "a buffer or a bias"
    # Initialising a weight is a write. With no version to go by, a 2-D view is taken for a Linear's weight.
    was_written = len(error.shape) == 2 if error.expected is None else error.expected > 0
    if error.node is None or (error.node in _VIEWS and was_written):
        return "a weight"
    return "a view" if error.node in _VIEWS else "an operation's output"


def _has(text: str, phrase: str) -> bool:
    wanted = logs.squeezed(re.sub(r"'\w+'$", "", phrase)).lower()  # a name at the end is the case's own
    return wanted in text or (len(text) >= _SHORTEST_PHRASE and text in wanted)


def _shows(text: str, symptom: str | tuple[str, ...], log: str) -> bool:
    if isinstance(symptom, tuple):
        return _has(text, symptom[0]) and all(each in log for each in symptom[1:])
    if not _has(text, symptom):
        return False
    # `text` has no spaces, so there "loss: nan" is also the start of "loss: nanoGPT".
    return len(symptom) >= _SHORTEST_PHRASE or bool(re.search(rf"{re.escape(symptom)}\b", log, re.IGNORECASE))


def _same_error(signature: Signature, text: str, seen: Overwritten | None) -> tuple[int, str] | None:
    match signature:
        case Raises(text=phrase) if _has(text, phrase):
            return 20, "the same message"
        case Crashes(text=phrase) if phrase and _has(text, phrase):
            return 20, "the same output before a crash"
        case Overwritten() if seen is not None and _family(seen) == _family(signature):
            alike = len(seen.shape) == len(signature.shape), seen.shape == signature.shape, seen.node == signature.node
            return 20 + sum(alike), f"the same message, also about {_family(seen)}"
        case Overwritten() if seen is not None:
            return 10 + (len(seen.shape) == len(signature.shape)), f"the same message, but about {_family(signature)}"
        case Overwritten() if _has(text, IN_PLACE):
            return 10, "the same message"
    return None


def _match(case: Case, variant: Variant, fails: Fails, like: tuple[int, str], torch: str | None) -> Match:
    score = like[0] - (4 if variant.role == "control" else 0)  # the message is not about a control's case
    is_absent = torch is not None and fails.package == "torch" and not fails.affects({"torch": torch})
    reason = f"{like[1]}, but only on {fails.releases}, and the log has {torch}" if is_absent else like[1]
    can_explain = fails.finding is not None and (torch is None or within(torch, since=OLDEST_TORCH_TO_EXPLAIN))
    return Match(case, variant, score, reason, can_explain and not is_absent, is_absent)


def _failures(cases: Sequence[Case]) -> Iterator[tuple[Case, Variant, Fails]]:
    return ((case, variant, fails) for case in cases for variant in case.variants for fails in variant.fails)


def _errors(message: logs.Message, cases: Sequence[Case], log: str, torch: str | None) -> Iterator[Match]:
    for reading in message:
        text, seen = reading.lower(), Overwritten.parse(reading)
        for case, variant, fails in _failures(cases):
            if like := _same_error(fails.signature, text, seen):
                yield _match(case, variant, fails, like, torch)
            if variant.name == "reported" and any(_shows(text, symptom, log) for symptom in case.symptoms):
                yield _match(case, variant, fails, _SYMPTOM, torch)


def _rank(match: Match) -> tuple[bool, int, bool, int, bool]:
    """What the log itself says comes before how common a cause is."""
    is_reported = match.variant.name == "reported"
    return not match.is_absent, match.score, not match.variant.candidate, match.case.frequency, is_reported


def matches(log: str, cases: Sequence[Case]) -> list[Match]:
    """Each case's closest variant, best first. The last error that any case knows outranks all before it."""
    (whole, messages), torch = logs.read(log), logs.torch_version(log)
    errors = [found for each in (whole, *messages) if (found := list(_errors(each, cases, log, torch)))]
    last = errors[-1] if errors else []
    readings, text = [each.lower() for message in (whole, *messages) for each in message], " ".join(whole).lower()
    warnings = [
        _match(case, variant, fails, _WARNING, torch)
        for case, variant, fails in _failures(cases)
        if (silent := fails.signature.prediction) and silent.warning
        if any(_has(each, silent.warning) for each in readings)
    ]
    ranked = []
    for case in cases:
        is_current = not last or any(match.case is case for match in last)
        considered = last if is_current else [match for found in errors for match in found]
        if own := [match for match in (*considered, *warnings) if match.case is case]:
            best = max(own, key=_rank)
            clues = min(3, sum(logs.squeezed(clue).lower() in text for clue in case.clues))
            reason = best.reason if is_current else f"{best.reason}, though not the log's last error"
            ranked.append((is_current, replace(best, score=best.score + 2 * clues, reason=reason)))
    ranked.sort(key=lambda each: (not each[1].is_absent, each[0], _rank(each[1])), reverse=True)
    return [match for _, match in ranked]
