"""Results as one HTML page that needs no script and no other file."""

from __future__ import annotations

from pathlib import Path

import jinja2

from repros.base.text import printable
from repros.suite.report.grid import Grid


def render(grid: Grid) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(grid=grid, symbols=grid.symbols)
