"""The commands, in the order that --help lists them."""

from __future__ import annotations

from typing import Annotated

import typer

import repros
from repros.cli import bisect, cache, cases, compare, explain, matrix, reduce, run
from repros.cli.options import WithCommand

app = typer.Typer(
    help=(repros.__doc__ or "").partition("\n")[0],
    epilog="Exit codes: 0 as expected, 1 a surprise or a fault found, 2 a wrong call, 3 no answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"repros {repros.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command("list")(cases.list_cases)
app.command()(cases.show)
app.command()(run.run)
app.command(cls=WithCommand)(matrix.matrix)
app.command()(matrix.report)
app.command(cls=WithCommand)(bisect.bisect)
app.command("explain", help=explain.SUMMARY)(lambda: None)  # for the list: `main` handles it before typer
app.command(cls=WithCommand)(compare.compare)
app.command(cls=WithCommand)(reduce.reduce)
app.command()(cases.export)
app.command()(cases.new)
app.command()(matrix.releases)
app.add_typer(cache.app, name="cache")
