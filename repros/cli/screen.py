"""Results go to standard output, and progress to standard error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from repros.base.text import one_line
from repros.suite.report.terminal import say

out = Console(highlight=False)
err = Console(highlight=False, stderr=True)


@contextlib.contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """A line that is rewritten on a terminal. A log gets the part before " | ", once."""
    if not (err.is_terminal and out.is_terminal):
        seen: set[str] = set()

        def log(text: str) -> None:
            if (step := text.partition(" | ")[0]) not in seen:
                seen.add(step)
                say(err, step)

        yield log
        return
    with out.status("") as spinner:  # on `out`, so that results print above it
        yield lambda text: spinner.update(Text(one_line(text, out.width - 3)))
