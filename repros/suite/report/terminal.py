"""Results for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from rich.console import Console
from rich.table import Table
from rich.text import Text

from repros.base.text import one_line, printable
from repros.suite.report.grid import Grid, tally
from repros.suite.results import Result

STYLES = {
    "surprise": "bold red",
    "reproduced": "yellow",
    "clean": "green",
    "changed": "cyan",
    "skipped": "dim",
    "untested": "magenta",
}


def say(console: Console, text: str, style: str = "") -> None:
    """Print `text` as it is: no markup, and no wrapping that would break a command when copied."""
    console.print(Text(printable(text), style), soft_wrap=True)


def table(*headings: str) -> Table:
    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(Text(one_line(heading)), overflow="fold")
    return made


def print_result(console: Console, result: Result) -> None:
    status = result.status
    detail = result.detail.rpartition("inplace operation: ")[2].partition(" Hint:")[0]
    line = Text.assemble((f"{status:<11}", STYLES[status]), one_line(result.name), (f" {one_line(detail, 160)}", "dim"))
    console.print(line, soft_wrap=True)


def print_surprise(console: Console, result: Result, where: str = "") -> None:
    say(console, f"\nSurprise: {result.name}{where}", STYLES["surprise"])
    say(console, result.account())


def _summary(results: Sequence[Result], role: str) -> Text:
    """How one case's variants of one role went, counted in setups."""
    statuses = Counter(result.status for result in results if result.role == role)
    reproduced, clean = statuses["reproduced"], statuses["clean"]
    if role == "failure":
        counts = [(reproduced, "reproduced", "reproduced"), (clean, "clean", "clean")]
    else:
        counts = [(reproduced + clean, "verified" if role == "fix" else "held", "clean")]
    counts.append((statuses["surprise"], "SURPRISE", "surprise"))
    return Text(", ").join(Text(f"{n} {word}", STYLES[style]) for n, word, style in counts if n) or Text("-", "dim")


def _case_label(result: Result) -> str:
    return f"{result.case} (candidate)" if result.candidate else result.case


def print_summary(console: Console, results: Sequence[Result]) -> None:
    for result in results:
        if result.surprise:
            print_surprise(console, result)
    summary = table("case", "failures", "fixes", "controls")
    for case, group in groupby(sorted(results, key=lambda r: (r.candidate, r.case)), _case_label):
        of_case = list(group)
        summary.add_row(Text(case), *(_summary(of_case, role) for role in ("failure", "fix", "control")))
    console.print("", summary, "")
    reported = (result for result in results if result.variant == "reported" and not result.candidate)
    if gone := dict.fromkeys(result.case for result in reported if result.status == "clean"):
        say(console, f"Reported failure not expected on this release: {', '.join(gone)}", "dim")
    for reason, times in Counter(result.detail for result in results if result.status == "skipped").items():
        say(console, f"{times} skipped: {reason}", "dim")
    for cause, times in Counter(result.detail for result in results if result.unanswered).items():
        say(console, f"{times} got {cause}.", STYLES["untested"])
    for notice in (notice for result in results for notice in result.notices):
        say(console, f"Warning: {notice}", "yellow")
    say(console, tally(results), STYLES["surprise"] if any(r.surprise for r in results) else "bold")


def print_grid(console: Console, grid: Grid) -> None:
    for column, result in grid.surprises:
        print_surprise(console, result, f" on {column.title}")
    # Where a circle cannot be written it would come out as "?", which means untested.
    plain = {} if console.encoding.startswith("utf") else str.maketrans("●○≠", "xo#")
    room = console.width - max(map(len, grid.rows), default=0)
    start = 0
    while grid.rows and start < len(grid.columns):  # as many tables as the width calls for
        stop = start + 1
        while stop < len(grid.columns) and sum(len(c.title) + 2 for c in grid.columns[start : stop + 1]) <= room:
            stop += 1
        part = table("", *(column.title for column in grid.columns[start:stop]))
        for name, cells in grid.rows.items():
            symbols = (Text(c.symbol.translate(plain), STYLES[c.status], justify="center") for c in cells[start:stop])
            part.add_row(Text(one_line(name)), *symbols)
        console.print("", part)
        start = stop
    say(console, f"\n{grid.legend.translate(plain)}", "dim")
    for column, result in grid.changes:
        say(console, f"{column.title} changed: {result.detail}", STYLES["changed"])
    for column in grid.untested:
        say(console, f"{column.title} untested: {column.batch.untested}", STYLES["untested"])
    for titles, warning in grid.warnings:
        say(console, f"Warning on {titles}: {warning}", "yellow")
    say(console, grid.headline, "bold")
