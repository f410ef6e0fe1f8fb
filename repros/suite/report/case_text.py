"""Cases for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from repros.base.text import one_line
from repros.base.versions import release
from repros.harness.case import Case, Fails, Variant
from repros.suite.catalog import CaseFile
from repros.suite.report.terminal import say, table

_CANDIDATE = "A candidate needs a GPU and has never run on one. It runs only when named, or with --candidates."
_HEADINGS = {"failure": "Failures", "fix": "Fixes", "control": "Controls"}


def _releases(fails: Fails, is_built_in: bool) -> str:
    """Only the built-in cases are known to have been run on every release."""
    return fails.releases if fails.names_releases or is_built_in else "no range of releases is declared"


def affected(case: Case, is_built_in: bool = True) -> str:
    """Adjacent ranges are joined, even if the message changes between them."""
    ranges: list[Fails] = []
    for fails in sorted(case.variant("reported").fails, key=lambda each: (each.package, release(each.since or "0"))):
        if ranges and fails.since and (ranges[-1].package, ranges[-1].before) == (fails.package, fails.since):
            ranges[-1] = replace(ranges[-1], before=fails.before)
        else:
            ranges.append(fails)
    releases = ", ".join(dict.fromkeys(_releases(each, is_built_in) for each in ranges))
    needs = [f"{each.name}>={each.since}" if each.since else each.name for each in case.variant("reported").needs]
    return f"{releases} with {', '.join(needs)}" if needs and is_built_in else releases


def print_list(console: Console, cases: Sequence[Case]) -> None:
    listing = table("case", "affects", "fault")
    listing.columns[0].no_wrap = True
    listing.columns[1].max_width = console.width // 4  # two long entries would crowd out every title
    for case in cases:
        releases = Text("GPU candidate", "dim") if case.is_candidate else Text(affected(case))
        listing.add_row(Text(case.name, "bold"), releases, Text(one_line(case.title)))
    console.print(listing)


def print_matches(console: Console, matches: Sequence[tuple[Case, Variant, str]], can_explain: bool) -> None:
    """`can_explain` says whether `repros explain` finds the first match's fault."""
    for case, variant, reason in matches:
        name = case.name if variant.name == "reported" else f"{case.name}:{variant.name}"
        say(console, f"{name} (candidate)" if variant.candidate else name, "bold")
        _indented(console, f"{case.title}: {reason}.", 2)
        if variant.role == "control":  # its fault is not the case's own
            _indented(console, variant.summary, 2)
        elif case.tell and (len(matches) > 1 or case.symptoms):
            _indented(console, f"Likely if {case.tell}.", 2)
    explain = ", or repros explain YOUR_SCRIPT for the line" if can_explain else ""
    say(console, f"\nNext: repros show {matches[0][0].name}{explain}.", "dim")


def _indented(console: Console, text: str, indent: int, style: str = "") -> None:
    console.print(Padding.indent(Text(one_line(text), style), indent))


def _print_variant(console: Console, variant: Variant, is_built_in: bool) -> None:
    needs = [*map(str, variant.needs), *(["CUDA"] if variant.cuda_only else [])]
    marks = ["candidate" if variant.candidate else "", f"needs {', '.join(needs)}" if needs else ""]
    _indented(console, variant.name + (f" ({'; '.join(filter(None, marks))})" if any(marks) else ""), 2, "cyan")
    _indented(console, variant.summary, 4)
    for fails in variant.fails:
        where = "".join(f", {name}={value}" for name, value in fails.where.items())
        _indented(console, f"{_releases(fails, is_built_in)}{where}: {fails.expectation}", 4, "yellow")
    _indented(console, "setups: " + ", ".join(setup.id for setup in variant.setups), 4, "dim")


def print_case(console: Console, found: CaseFile, only: str | None) -> None:
    case = found.case
    say(console, f"{case.name}: {case.title}", "bold")
    say(console, f"Report:  {case.report}\nAffects: {affected(case, found.is_built_in)}\n")
    if any(variant.candidate for variant in case.variants):
        say(console, f"{_CANDIDATE}\n", "yellow")
    say(console, "Cause", "bold")
    for paragraph in found.description.split("\n\n"):
        _indented(console, paragraph, 2)
        console.print()
    say(console, f"Faulty lines, in {found.source.path}", "bold")
    for number, line in found.marked_lines.items():
        say(console, f"  {number:>4}  {line}")
    for role, heading in _HEADINGS.items():
        if variants := [each for each in case.variants if each.role == role and only in (None, each.name)]:
            say(console, f"\n{heading}", "bold")
            for variant in variants:
                _print_variant(console, variant, found.is_built_in)
