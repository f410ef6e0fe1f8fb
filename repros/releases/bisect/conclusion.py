"""What a bisection found, as its JSON file has it and as a paragraph for a bug report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from repros.base.markdown import block, code
from repros.base.text import one_line
from repros.releases.search import UNTESTABLE

FLAKY = "flaky: "  # starts the detail of a probe whose runs disagree


def quoted(command: str) -> str:
    """To follow a colon."""
    return f" {code(command)}" if command == one_line(command) else f"\n\n{block(command)}"  # with its spaces


@dataclass
class Probe:
    """All the runs on one release."""

    version: str
    verdict: str
    date: str
    device: str
    log: str  # of the first run
    detail: str = ""
    runs: int = 0
    seconds: float = 0.0
    build: str = ""
    python: str = ""
    commit: str = ""

    def bullet(self, package: str) -> str:
        facts = [self.date and f"released {self.date}", f"Python {self.python}", self.device]
        facts += [f"{self.runs} runs"] if self.runs > 1 else []
        return f"- {package} {self.build} ({', '.join(filter(None, facts))}): {code(self.detail)}"


@dataclass
class Conclusion:
    package: str
    status: str = "error"
    last_old: str | None = None
    first_new: str | None = None
    untested_between: list[str] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)  # sides of a boundary that did not do the same again
    probes: list[Probe] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    difference: dict[str, Any] | None = None  # where the numbers of `first_new` part from the old end's
    remarks: list[str] = field(default_factory=list)  # on comparing the numbers of ends that both pass
    summary: str = "The bisection stopped before it finished."

    def paragraph(self, subject: str, held: str | None, command: str, more: Sequence[str] = ()) -> str:
        probes = {probe.version: probe for probe in self.probes}
        fixed, untested = f", with {held} held fixed" if held else "", ", ".join(self.untested_between)
        flaky = [probe.version for probe in self.probes if probe.detail.startswith(FLAKY)]
        remarks = []
        if self.unconfirmed:
            sides = [probes[version] for version in self.unconfirmed]
            if set(flaky) & set(self.unconfirmed):
                headline = f"is flaky{fixed}, so no boundary is named. Make it steady, or raise --repeat."
            else:
                headline = f"could not be run again on both sides of a change{fixed}, so no boundary is named."
        elif self.last_old and self.first_new:
            old, new = sides = [probes[self.last_old], probes[self.first_new]]
            headline = f"changed between {self.package} {old.version} and {new.version}{fixed}."
            if untested:
                among = f"The first changed one is among {untested}, {new.version}."
                remarks.append(f"- Ambiguous: untestable releases hide the boundary. {among}")
            if flaky:
                remarks.append(f"- It was flaky on {', '.join(flaky)}, so this may be luck.")
            if old.commit and new.commit:
                remarks.append(f"- Commits: https://github.com/pytorch/pytorch/compare/{old.commit}...{new.commit}")
        else:
            old, new = sides = [probe for probe in self.probes if probe.verdict != UNTESTABLE]
            headline = f"behaves the same on {self.package} {old.version} and {new.version}{fixed}."
            if untested:
                remarks.append(f"- Ambiguous: a change may lie among the untestable {untested}.")
        bullets = [side.bullet(self.package) for side in sides]
        remarks += [f"- {each}" for each in (*self.remarks, *more)]
        return "\n".join([f"{code(subject)} {headline}", *bullets, *remarks, f"- To repeat:{quoted(command)}"])
