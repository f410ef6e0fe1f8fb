"""`repros list`, `show`, `new` and `export`."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from repros.cli import options

Selector = Annotated[str, typer.Argument(metavar="CASE[:VARIANT]", help="A case's name or file.")]


def list_cases(
    match: Annotated[
        str | None, typer.Option(metavar="TEXT", help="An error message or a whole log; - reads standard input.")
    ] = None,
) -> None:
    """List the cases, or those that fail with a given message."""
    import os

    from repros.base import files
    from repros.base.errors import NoAnswer, WrongCall
    from repros.cli.screen import out
    from repros.suite import catalog
    from repros.suite.match import SIZE_LIMIT, matches
    from repros.suite.report import case_text

    cases = [found.case for found in catalog.built_in()]
    if match is None:
        case_text.print_list(out, cases)
        return
    text = files.decode(files.read_stream(sys.stdin.buffer, "The log", SIZE_LIMIT)) if match == "-" else match
    if not text.strip():
        raise WrongCall("There is no text to match. Pass the error message, or pipe a log into `--match -`.")
    if not (found := matches(text, cases)):
        if match != "-" and os.path.isfile(match):
            raise WrongCall(f"--match takes text. To match that file: repros list --match - < {shlex.quote(match)}")
        raise NoAnswer("No case matches that text. `repros list` shows them all, and `repros new` starts one.")
    case_text.print_matches(out, [(each.case, each.variant, each.reason) for each in found], found[0].can_explain)


def show(case: Selector) -> None:
    """Show a case's report, cause, faulty lines, fixes and affected versions."""
    from repros.cli.screen import out
    from repros.suite import catalog
    from repros.suite.report import case_text

    case_text.print_case(out, *catalog.find(case))


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as stale-mask.")],
    folder: Annotated[Path, typer.Option("--in", metavar="FOLDER", help="Where to write it.")] = Path(),
    like: Annotated[
        str | None, typer.Option(metavar="CASE", help="Start from this built-in case, such as a hang.")
    ] = None,
) -> None:
    """Write a working case file to start from."""
    from repros.suite.new import write_case

    path = write_case(name, folder, like)
    print(f"Wrote {path}. Run it with: repros run {shlex.quote(str(path))}")


def export(
    case: Selector,
    setup: options.SetupId = None,
    size: options.Size = "small",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Instead of standard output.")
    ] = None,
) -> None:
    """Write one variant as a standalone script for a bug report."""
    from repros.base import files
    from repros.suite import catalog
    from repros.suite.export import script

    trial = catalog.select_variant(case, size, setup)[0]
    if output is None:
        sys.stdout.buffer.write(script(trial).encode())
        return
    files.check_writable(output, inputs=[trial.path])
    files.write_text(output, script(trial))
