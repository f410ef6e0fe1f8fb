"""Text for people to read: counts, lists, and other programs' output made safe to show."""

from __future__ import annotations

import re
from collections.abc import Sequence

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` without colour codes, or anything else that a terminal would obey."""
    return _UNPRINTABLE.sub("", _ESCAPE_SEQUENCE.sub("", text))


def one_line(text: str, limit: int = 10_000) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def redacted(text: str) -> str:
    """`text` without the credentials of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def count(number: int, noun: str) -> str:
    """As in "1 step" and "2 steps"."""
    return f"{number} {noun}{'s' * (number != 1)}"


def listed(items: Sequence[object], most: int = 6, separator: str = ", ") -> str:
    """As in "a, b, c and 4 more"."""
    return separator.join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")
