"""Put text into Markdown so that it stays text."""

from __future__ import annotations

import re

from repros.base.text import first_part, last_part, one_line, printable

LONGEST_BLOCK = 8000


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    """A code span, in which links, mentions and HTML are all inert."""
    line = one_line(text) or " "
    pad = " " if "`" in line else ""
    return f"{_ticks(line, 1)}{pad}{line}{pad}{_ticks(line, 1)}"


def block(text: str, language: str = "text", limit: int = LONGEST_BLOCK) -> str:
    body = printable(text)
    if len(body) > limit:
        body = f"{first_part(body, limit // 2)}\n{last_part(body, limit // 2)}"
    return f"{_ticks(body, 3)}{language}\n{body}\n{_ticks(body, 3)}"
