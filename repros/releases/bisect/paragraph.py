"""A bisection's result, worded for a bug report."""

from __future__ import annotations

from repros.releases.bisect import FLAKY
from repros.releases.bisect.conclusion import Conclusion, Probe
from repros.releases.search import UNTESTABLE
from repros.suite.report.markdown import code


def _side(package: str, probe: Probe) -> str:
    facts = [probe.date and f"released {probe.date}", f"Python {probe.python}", probe.device]
    if probe.runs > 1:
        facts.append(f"{probe.runs} runs")
    return f"- {package} {probe.build} ({', '.join(filter(None, facts))}): {code(probe.detail)}"


def _unconfirmed(conclusion: Conclusion, subject: str, fixed: str) -> list[str]:
    sides = [conclusion.probe(version) for version in conclusion.unconfirmed]
    if any(side.detail.startswith(FLAKY) for side in sides):
        headline = f"{subject} is flaky{fixed}, so no boundary is named. Make it steady, or raise --repeat."
    else:
        headline = f"{subject} could not be run again on both sides of a change{fixed}, so no boundary is named."
    return [headline, *(_side(conclusion.package, side) for side in sides)]


def _unchanged(conclusion: Conclusion, subject: str, fixed: str) -> list[str]:
    package = conclusion.package
    old, new = (probe for probe in conclusion.probes if probe.verdict != UNTESTABLE)
    lines = [f"{subject} behaves the same on {package} {old.version} and {new.version}{fixed}."]
    lines += [_side(package, old), _side(package, new)]
    if conclusion.untested_between:
        lines.append(f"- Ambiguous: a change may lie among the untestable {', '.join(conclusion.untested_between)}.")
    return lines


def _changed(conclusion: Conclusion, subject: str, fixed: str) -> list[str]:
    package = conclusion.package
    old, new = conclusion.probe(conclusion.last_old), conclusion.probe(conclusion.first_new)
    lines = [f"{subject} changed between {package} {old.version} and {new.version}{fixed}."]
    lines += [_side(package, old), _side(package, new)]
    if conclusion.untested_between:
        among = ", ".join([*conclusion.untested_between, new.version])
        lines.append(f"- Ambiguous: untestable releases hide the boundary. The first changed one is among {among}.")
    if flaky := [probe.version for probe in conclusion.probes if probe.detail.startswith(FLAKY)]:
        lines.append(f"- It was flaky on {', '.join(flaky)}, so this may be luck.")
    if old.commit and new.commit:
        lines.append(f"- Commits: https://github.com/pytorch/pytorch/compare/{old.commit}...{new.commit}")
    return lines


def paragraph(conclusion: Conclusion, subject: str, held: str | None, command: str) -> str:
    if conclusion.status == "error":
        return conclusion.summary
    words = _unconfirmed if conclusion.unconfirmed else _changed if conclusion.first_new else _unchanged
    lines = words(conclusion, code(subject), f", with {held} held fixed" if held else "")
    return "\n".join([*lines, f"- To repeat: {code(command)}"])
