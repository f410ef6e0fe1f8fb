"""What `explain` found, as the dictionaries that its JSON file holds and as text."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from repros.text import printable

Finding = dict[str, Any]
_PLACES = {"saved": "saved at", "write": "written at", "checkpoint": "checkpoint", "lookup": "looked up"}
_HEADLINES = {
    "overwritten": "backward read a saved tensor that had been written to",
    "hidden-checkpoint-input": "a tensor with history reached a reentrant checkpoint unseen, and its graph ran again",
    "attribute-lost": "backward looked for a Python attribute that had been dropped",
}


def identity(finding: Finding) -> tuple[object, ...]:
    """Findings of one kind on the same lines are one finding, in whatever step or rank."""
    places = (finding.get(name) or {} for name in _PLACES)
    return (finding["kind"], finding.get("attribute"), *((place.get("file"), place.get("line")) for place in places))


def _short(path: str) -> str:
    inside = path.startswith(os.getcwd() + os.sep)
    return os.path.relpath(path) if inside else path


def _row(label: str, text: str, wrap: bool = True) -> str:
    body = textwrap.wrap(text, 100, break_on_hyphens=False, break_long_words=False) if wrap else [text]
    return f"  {label:<11} " + ("\n" + " " * 14).join(body)


def _place_rows(label: str, place: dict[str, Any] | None) -> Iterator[str]:
    if place is None:
        yield _row(label, "cannot tell")
        return
    facts = ", ".join(filter(None, [place.get("op"), place.get("module") and f"in {place['module']}"]))
    yield _row(label, f"{_short(place['file'])}:{place['line']}" + (f"  ({facts})" if facts else ""), wrap=False)
    if place.get("source"):
        yield _row("", f"    {place['source']}", wrap=False)
    if inside := place.get("inside"):
        yield _row("", f"through {inside['file']}:{inside['line']}", wrap=False)
        yield _row("", f"    {inside['source']}", wrap=False)


def brief(finding: Finding) -> str:
    """On one line, for a table or a bug report."""
    places = [
        f"{label} {_short(at['file'])}:{at['line']}" for name, label in _PLACES.items() if (at := finding.get(name))
    ]
    return ", ".join([f"{finding['kind']} ({'silent' if finding['silent'] else 'PyTorch raised'})", *places])


def describe(finding: Finding) -> str:
    ranks = finding.get("ranks", [finding["rank"]])
    where = f" on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks != [0] else ""
    loudness = "PyTorch raised nothing" if finding["silent"] else "PyTorch raised"
    lines = [f"{finding['kind']}: {_HEADLINES[finding['kind']]} ({loudness}{where})"]
    for name, label in _PLACES.items():
        if name in finding:
            lines += _place_rows(label, finding[name])
    rows = {"tensor": finding.get("tensor"), "aliasing": finding.get("alias"), "cause": finding.get("cause")}
    rows |= {"fix": finding["advice"], "see": f"repros show {finding['case']}"}
    return printable("\n".join([*lines, *(_row(label, text) for label, text in rows.items() if text)]))


class Explanation:
    """`findings` holds each fault once; `notes` says what could not be watched."""

    def __init__(self, on_change: Callable[[Explanation], None] = lambda _: None) -> None:
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self._on_change = on_change

    def add(self, finding: Finding) -> None:
        ranks = finding.get("ranks", [finding["rank"]])
        known = next((each for each in self.findings if identity(each) == identity(finding)), None)
        if known is None:
            self.findings.append({**finding, "ranks": ranks})
        else:
            ranks = sorted({*ranks, *known["ranks"]})
            known.update(finding if known["silent"] and not finding["silent"] else {}, ranks=ranks, rank=ranks[0])
        self._on_change(self)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self._on_change(self)

    def __str__(self) -> str:
        count = len(self.findings)
        headline = f"repros explain: {count or 'no'} fault{'s' * (count > 1)} found"
        return "\n\n".join([headline, *map(describe, self.findings), *(f"Note: {note}" for note in self.notes)])
