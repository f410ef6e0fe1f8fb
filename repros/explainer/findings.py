"""A finding: the type that detectors make, the dictionary that users get, and its text."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from repros.base.places import Place, place_rows, row, shared_callers, short_path
from repros.base.text import listed, printable
from repros.explainer.releases import Releases
from repros.explainer.stored import upgraded

Record = dict[str, Any]  # a finding as JSON holds it
_TESTS_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Each kind is a subclass, whose fields go into the record."""

    kind: ClassVar[str]
    headline: ClassVar[str]
    # The subclass's fields that the text shows, with their labels. A place that is None is shown as unknown.
    place_labels: ClassVar[Sequence[tuple[str, str]]] = ()
    detail_labels: ClassVar[Sequence[tuple[str, str]]] = ()
    may_hang: ClassVar[bool] = False  # so whoever holds findings back until the end should print this one at once

    silent: bool
    cause: str | None
    advice: str
    case: str | None = None
    releases: Releases | None = None
    is_warning: bool = False  # a sound job might do this on purpose
    ever_silent: bool = False  # it passed in silence once, even if the same lines raise at another time
    passing: bool = False  # it did no lasting harm
    at: Sequence[tuple[str, Place | None]] = ()  # each place with its role, the most telling first

    def places(self) -> Sequence[tuple[str, Place | None]]:
        return self.at

    def identity(self) -> tuple[object, ...]:
        """Findings that agree in this are one finding, in whatever step or rank."""
        return self.kind, *sorted((role, place["file"], place["line"]) for role, place in self.places() if place)

    def record(self, step: int, rank: int) -> Record:
        places = [{"role": role, **place} for role, place in self.places() if place]
        named = {
            "kind": self.kind,
            "id": _digest(self.identity()),
            "headline": self.headline,
            "may_hang": self.may_hang,
        }
        labels = {"places": dict(self.place_labels), "details": dict(self.detail_labels)}
        own = {name: value for name, value in asdict(self).items() if name not in ("is_warning", "at")}
        return {**named, "step": step, "rank": rank, "ranks": [rank], "places": places, **own, "labels": labels}


def _digest(identity: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]


def id_of(record: Record) -> str:
    return str(upgraded(record)["id"])


def _places(record: Record) -> list[tuple[str, Place | None]]:
    """Each with its label, in the order in which to read them."""
    fields = [(label, record[name]) for name, label in upgraded(record)["labels"]["places"].items()]
    return fields or [(place["role"], place) for place in record.get("places", ())]


def _raised(record: Record) -> str:
    return "PyTorch raised, and the job went on" if record.get("caught") else "PyTorch raised"


def brief(record: Record) -> str:
    """On one line, for a table or a bug report."""
    places = [f"{label} {short_path(at['file'])}:{at['line']}" for label, at in _places(record) if at]
    return ", ".join([f"{record['kind']} ({'silent' if record['silent'] else _raised(record)})", *places])


def ranks_of(record: Record) -> list[int]:
    return list(record.get("ranks", [record["rank"]]))


def on_ranks(record: Record) -> str:
    ranks = ranks_of(record)
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def in_tests(record: Record) -> str:
    return f", in {listed(record['tests'], _TESTS_NAMED)}" if record.get("tests") else ""


def describe(record: Record) -> str:
    title = ": ".join(filter(None, [record["kind"], record.get("headline")]))
    lines = [f"{title} ({'PyTorch raised nothing' if record['silent'] else _raised(record)})"]
    step = f"in step {record['step']}, " if "step" in record else ""
    lines.append(row("seen", f"{step}on {on_ranks(record)}{in_tests(record)}"))
    shared = shared_callers([place for _, place in _places(record) if place])
    for label, place in _places(record):
        lines += place_rows(label, place, shared)
    rows = {label: record[name] for name, label in upgraded(record)["labels"]["details"].items()}
    see = record.get("case") and f"repros show {record['case']}"
    releases = record.get("releases") and record["releases"]["change"]
    rows |= {"cause": record.get("cause"), "fix": record["advice"], "releases": releases, "see": see}
    return printable("\n".join([*lines, *(row(label, text) for label, text in rows.items() if text)]))
