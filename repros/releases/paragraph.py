"""A bisection's result, worded for a bug report."""

from __future__ import annotations

from repros.releases.bisect import Finding, Probe
from repros.releases.search import UNTESTABLE
from repros.report.markdown import code


def _side(package: str, probe: Probe) -> str:
    facts = [probe.date and f"released {probe.date}", f"Python {probe.python}", probe.device]
    return f"- {package} {probe.build} ({', '.join(filter(None, facts))}): {code(probe.detail)}"


def paragraph(finding: Finding, subject: str, held: str | None, command: str) -> str:
    package = finding.package
    fixed = f", with {held} held fixed" if held else ""
    if finding.status == "error":
        return finding.summary
    changed = finding.first_new is not None
    if not changed:
        old, new = (probe for probe in finding.probes if probe.verdict != UNTESTABLE)
        lines = [f"{code(subject)} behaves the same on {package} {old.version} and {new.version}{fixed}."]
    else:
        old, new = finding.probe(finding.last_old), finding.probe(finding.first_new)
        lines = [f"{code(subject)} changed between {package} {old.version} and {new.version}{fixed}."]
    lines += [_side(package, old), _side(package, new)]
    if finding.status == "ambiguous" and not changed:
        lines.append(f"- Ambiguous: a change may lie among the untestable {', '.join(finding.untested_between)}.")
    elif finding.status == "ambiguous":
        candidates = ", ".join([*finding.untested_between, new.version])
        lines.append(
            f"- Ambiguous: untestable releases hide the boundary. The first changed one is among {candidates}."
        )
    if changed and old.commit and new.commit:
        lines.append(f"- Commits: https://github.com/pytorch/pytorch/compare/{old.commit}...{new.commit}")
    return "\n".join([*lines, f"- To repeat: {code(command)}"])
