"""Which cases fail with the message in a pasted log."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from repros import files
from repros.harness.case import Case, Variant
from repros.harness.signatures import NoGradient, Overwritten, Raises, Signature
from repros.messages import IN_PLACE
from repros.text import printable

SIZE_LIMIT = 16 * files.MIB
_SHORTEST_PHRASE = 20
# What launchers and CI services put before each line, wrapped ones included.
_PREFIX = re.compile(r"^(?:[ \t]*(?:\[[a-z]+\d+\]:|\d+:(?= )|E(?=   )|>|\d{4}-\d\d-\d\d[T ][\d:.,]+Z?))+", re.MULTILINE)
_DECORATION = re.compile(r"\\[nr]|[\s\u2500-\u257f\u200b]")
_VIEWS = ("AsStrided", "T", "Transpose", "Permute", "View", "Slice", "Select", "Squeeze", "Unsqueeze", "ReshapeAlias")


@dataclass(frozen=True)
class Match:
    case: Case
    variant: Variant
    score: int
    reason: str


def _squeezed(text: str) -> str:
    return _DECORATION.sub("", _PREFIX.sub("", printable(text.replace("\r\n", "\n").replace("\r", "\n"))))


def _family(error: Overwritten) -> str:
    """What kind of tensor a version error is about. Its exact shape, dtype and device say little."""
    if error.node is None and (len(error.shape) <= 1 or "Long" in str(error.dtype)):
        return "a buffer or a bias"
    # Initialising a weight is a write. With no version to go by, a matrix's view is that which a Linear saves.
    was_written = len(error.shape) == 2 if error.expected is None else error.expected > 0
    if error.node is None or (error.node in _VIEWS and was_written):
        return "a weight"
    return "a view" if error.node in _VIEWS else "an operation's output"


def _has(text: str, phrase: str) -> bool:
    wanted = _squeezed(re.sub(r"'\w+'$", "", phrase)).lower()  # a name at the end is the case's own
    return wanted in text or (len(text) >= _SHORTEST_PHRASE and text in wanted)


def _likeness(signature: Signature, text: str, seen: Overwritten | None) -> tuple[int, str] | None:
    match signature:
        case Raises(text=phrase) if _has(text, phrase):
            return 20, "the same message"
        case NoGradient(warning=str(phrase)) if _has(text, phrase):
            return 24, "the same warning"  # it comes before, and explains, any error that follows it
        case Overwritten() if seen is not None and _family(seen) == _family(signature):
            alike = [
                len(seen.shape) == len(signature.shape),
                seen.shape == signature.shape,
                seen.node == signature.node,
            ]
            return 20 + sum(alike), f"the same message, also about {_family(seen)}"
        case Overwritten() if seen is not None:
            return 10 + (len(seen.shape) == len(signature.shape)), f"the same message, but about {_family(signature)}"
        case Overwritten() if _has(text, IN_PLACE):
            return 10, "the same message"
    return None


def _prominence(variant: Variant) -> int:
    """A case that is about this message comes before one that meets it in passing."""
    return 1 if variant.name == "reported" else -4 if variant.role == "control" else 0


def matches(log: str, cases: Iterable[Case]) -> list[Match]:
    """Each case's closest variant, best first."""
    squeezed = _squeezed(log)
    text, seen = squeezed.lower(), Overwritten.parse(squeezed)
    best = []
    for case in cases:
        clues = min(3, sum(_squeezed(clue).lower() in text for clue in case.clues))
        found = [
            Match(case, variant, like[0] + 2 * clues + _prominence(variant), like[1])
            for variant in case.variants
            for fails in variant.fails
            if (like := _likeness(fails.signature, text, seen))
        ]
        best += [max(found, key=lambda match: match.score)] if found else []
    return sorted(best, key=lambda match: -match.score)
