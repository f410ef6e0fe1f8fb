"""Results as GitHub Markdown, for a job summary."""

from __future__ import annotations

import re

from repros.base.markdown import block, code
from repros.suite.report.grid import Grid

# GitHub drops a job summary over 1 MiB.
MOST_SURPRISES = 50


def _row(cells: list[str]) -> str:
    # A backslash before a bar would undo the bar's escape.
    return "| " + " | ".join(re.sub(r"\\*\|", r"\\|", cell) for cell in cells) + " |"


def render(grid: Grid) -> str:
    parts = ["## repros", code(grid.headline)]
    for column, result in grid.surprises[:MOST_SURPRISES]:
        parts += [f"### Surprise: {code(result.name)} on {code(column.title)}", block(result.account())]
    if len(grid.surprises) > MOST_SURPRISES:
        parts.append(f"{len(grid.surprises) - MOST_SURPRISES} more surprises are in the JSON and the HTML page.")
    lines = [_row(["", *(code(column.title) for column in grid.columns)]), "| --- |" + " :-: |" * len(grid.columns)]
    lines += [_row([code(name), *(cell.symbol for cell in cells)]) for name, cells in grid.rows.items()]
    parts += ["\n".join(lines), code(grid.legend)]
    for column, result in grid.changes[:MOST_SURPRISES]:
        parts += [f"### Changed: {code(result.name)} on {code(column.title)}", block(result.detail)]
    for column in grid.untested:
        parts += [f"### Untested: {code(column.title)}", block(column.batch.untested)]
    for titles, warning in grid.warnings[:MOST_SURPRISES]:
        parts += [f"### Warning on {code(titles)}", block(warning)]
    environments = [_row([code(column.title), code(column.environment)]) for column in grid.columns]
    parts.append("\n".join(["| Column | Environment |", "| --- | --- |", *environments]))
    return "\n\n".join(parts) + "\n"
