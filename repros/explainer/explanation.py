"""All that a watch has found, and how much that is worth."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from repros.base.text import printable
from repros.explainer.findings import Record, brief, describe, id_of, in_tests, on_ranks


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _worth(record: Record) -> tuple[bool, int]:
    """Of two accounts of one fault, keep that which explains an error, or else that which saw more."""
    return not record["silent"], len(record.get("places", ()))


def _merged(known: Record, new: Record) -> Record:
    both = known, new
    merged = {**known, **max(both, key=_worth), "ranks": sorted({*known["ranks"], *new["ranks"]})}
    merged["rank"] = merged["ranks"][0]
    if steps := [each["step"] for each in both if "step" in each]:
        merged["step"] = min(steps)
    if tests := [test for each in both for test in each.get("tests", ())]:
        merged["tests"] = list(dict.fromkeys(tests))
    if any(each.get("ever_silent") for each in both):
        merged["ever_silent"] = True
    return merged


class Explanation:
    """`findings` and `warnings` hold each once. `notes` says what could not be watched."""

    def __init__(self, on_change: Callable[[Explanation], None] = lambda _: None) -> None:
        self.findings: list[Record] = []
        self.warnings: list[Record] = []
        self.notes: list[str] = []
        self.checked: list[str] = []
        self.steps = 0
        self.complete = False
        self.is_broken = False
        self.subject = "the block"
        self.failure: str | None = None  # how the subject ended, if not well: "raised KeyError"
        self.on_change = on_change

    def add(self, finding: Record, warning: bool = False) -> None:
        records, ranks = self.warnings if warning else self.findings, finding.get("ranks", [finding["rank"]])
        if warning and any(id_of(each) == id_of(finding) for each in self.findings):
            return
        if not warning:  # what was a doubt is now proved
            self.warnings[:] = [each for each in self.warnings if id_of(each) != id_of(finding)]
        known = next((each for each in records if id_of(each) == id_of(finding)), None)
        if known is None:
            records.append({**finding, "ranks": ranks})
        else:
            known.update(_merged(known, {**finding, "ranks": ranks}))
        self.on_change(self)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.on_change(self)

    def broke(self, text: str) -> None:
        """Note that a part of the watch failed by an error of ours, or never started."""
        self.is_broken = True
        self.note(text)

    def finish(self, failure: str | None = None, killed: bool = False) -> None:
        self.failure, self.complete = failure, not killed and not self.notes

    def as_json(self) -> dict[str, Any]:
        names = "findings", "warnings", "notes", "checked", "steps", "complete"
        return {name: getattr(self, name) for name in names}

    def _verdict(self) -> list[str]:
        """What stands in the way of an all-clear comes first."""
        sentences, steps = [], _count(self.steps, "step")
        if self.failure and not self.findings:
            doubt = "only a warning may explain it" if self.warnings else "this does not explain it"
            sentences.append(f"{self.subject} {self.failure}, and {doubt}.")
        elif self.failure:
            all_silent = all(each["silent"] for each in self.findings)
            doubt = ", and what was found may not explain it" if all_silent else ""
            sentences.append(f"{self.subject} {self.failure}{doubt}.")
        if self.findings:
            sentences.append(f"{_count(len(self.findings), 'fault')} found in {steps}.")
        elif not self.steps:
            sentences.append(f"{'It' if sentences else self.subject} ran no backward, so nothing was checked.")
        else:
            whole = self.complete and not self.failure
            sentences.append(
                f"no fault found in {steps}." if whole else f"nothing found in what was watched of {steps}."
            )
        if self.warnings:
            sentences.append(f"{_count(len(self.warnings), 'warning')}.")
        if self.steps and self.checked:
            sentences.append(f"Checked: {', '.join(self.checked)}.")
        return [sentences[0], *(each[0].upper() + each[1:] for each in sentences[1:])]

    def _text(self, tell: Callable[[Record], str], gap: str) -> str:
        told = [*map(tell, self.findings), *(f"warning: {tell(each)}" for each in self.warnings)]
        notes = (f"Note: {note}" for note in self.notes)
        return printable(gap.join([f"repros explain: {' '.join(self._verdict())}", *told, *notes]))

    def summary(self) -> str:
        """For the end of a run whose findings were printed as they came."""
        text = self._text(lambda record: f"{brief(record)}, on {on_ranks(record)}{in_tests(record)}", "\n  ")
        has_tests = any("tests" in each for each in self.findings)
        return f"{text}\n  To fail just the tests that hold a fault: pytest --repros-explain" if has_tests else text

    def __str__(self) -> str:
        return self._text(describe, "\n\n")


def say(text: str) -> None:
    """A closed or full standard error must not end the job."""
    with contextlib.suppress(OSError, ValueError):
        print(f"\n{text}", file=sys.stderr, flush=True)


class Announcer:
    """Prints each finding and warning once. Call it whenever the explanation has changed."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def __call__(self, explanation: Explanation) -> None:
        for prefix, records in (("", explanation.findings), ("warning: ", explanation.warnings)):
            for record in records:
                if prefix + id_of(record) not in self._told:
                    self._told.add(prefix + id_of(record))
                    say(f"repros explain: {prefix}{describe(record)}")
