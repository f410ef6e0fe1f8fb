"""Text for people to read: counts, lists, and other programs' output made safe to show."""

from __future__ import annotations

import re
from collections.abc import Sequence

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WORKFLOW_COMMAND = re.compile(r"(?<![^\r\n])[^\S\r\n]*(?=::[A-Za-z].*::)|##(?=\[[A-Za-z])")


def printable(text: str) -> str:
    """`text` without colour codes, or anything else that a terminal would obey."""
    return _UNPRINTABLE.sub("", _ESCAPE_SEQUENCE.sub("", text))


def inert(text: str) -> str:
    """`text` with a backslash in whatever GitHub Actions would obey in a log. Indenting a command does not stop it."""
    return _WORKFLOW_COMMAND.sub(r"\g<0>\\", text)


def first_part(text: str, limit: int) -> str:
    """At most `limit` characters: whole lines, or else whole words, where that keeps at least half of them."""
    if len(text) <= limit:
        return text
    cuts = (text.rfind(gap, limit // 2, limit + 1) for gap in "\n ")
    return text[: next((cut for cut in cuts if cut >= 0), limit)]


def last_part(text: str, limit: int) -> str:
    """The same from the end, after a line that says so if anything was left out."""
    return text if len(text) <= limit else f"...\n{first_part(text[: -limit - 1 : -1], limit - 4)[::-1]}"


def one_line(text: str, limit: int = 10_000) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else f"{first_part(line, limit - 3)}..."


def redacted(text: str) -> str:
    """`text` without the credentials of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def count(number: int, noun: str) -> str:
    """As in "1 step" and "2 steps"."""
    return f"{number} {noun}{'s' * (number != 1)}"


def listed(items: Sequence[object], most: int = 6, separator: str = ", ") -> str:
    """As in "a, b, c and 4 more"."""
    return separator.join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")
