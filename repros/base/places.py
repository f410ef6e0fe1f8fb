"""A line of a job, as JSON holds it and as people read it."""

from __future__ import annotations

import itertools
import os
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

Place = dict[str, Any]  # file, line and source, and where known op, module, inside and callers
_CALLERS_SHOWN = 2  # at either end


def short_path(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:  # the script removed its working folder
        return path


def row(label: str, text: str, wrap: bool = True) -> str:
    body = textwrap.wrap(text, 100, break_on_hyphens=False, break_long_words=False) if wrap else [text]
    return f"  {label:<11} " + ("\n" + " " * 14).join(body)


def shared_callers(places: Sequence[Place]) -> int:
    """How many of their outermost callers they all have in common. Those tell nothing."""
    stacks = [[(each["file"], each["line"]) for each in reversed(at["callers"])] for at in places if "callers" in at]
    return len(list(itertools.takewhile(lambda lines: len(set(lines)) == 1, zip(*stacks, strict=False))))


def located(place: Place, gap: str = " ") -> str:
    """As in `train.py:15 (clamp, in Gated)`."""
    facts = ", ".join(filter(None, [place.get("op"), place.get("module") and f"in {place['module']}"]))
    return f"{short_path(place['file'])}:{place['line']}" + (f"{gap}({facts})" if facts else "")


def place_rows(label: str, place: Place | None, shared: int) -> Iterator[str]:
    if place is None:
        yield row(label, "cannot tell")
        return
    yield row(label, located(place, "  "), wrap=False)
    if place.get("source"):
        yield row("", f"    {place['source']}", wrap=False)
    if inside := place.get("inside"):
        yield row("", f"through {inside['file']}:{inside['line']}", wrap=False)
        yield row("", f"    {inside['source']}", wrap=False)
    callers = place.get("callers", [])
    own = callers[: len(callers) - shared]
    for caller in own if len(own) <= 2 * _CALLERS_SHOWN else own[:_CALLERS_SHOWN] + own[-_CALLERS_SHOWN:]:
        yield row("", f"called from {short_path(caller['file'])}:{caller['line']}:  {caller['source']}", wrap=False)
