"""`repros reduce`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from repros.base import files
from repros.base.errors import NoAnswer, WrongCall
from repros.base.text import count
from repros.cli import options
from repros.cli.compare import sides

if TYPE_CHECKING:
    from repros.explainer.findings import Record
    from repros.reduce.reduction import Reduced

_DEFAULT_TIMEOUT = 1800
_OUR_FIELD = '"has_fix":'


def _check_outputs(paths: Sequence[Path], inputs: Collection[Path]) -> None:
    """A job may use any file, so only an empty one is replaced, or one that this command has written."""
    from repros.reduce.reduction import SIGNATURE

    files.check_writable(*paths, inputs=inputs)
    if len({each.resolve() for each in paths}) < len(paths):
        raise WrongCall("-o, --report and --json name the same file. Give each its own.")
    for path in filter(Path.exists, paths):
        text = files.tail(path, files.MIB)
        if path.name == "__init__.py" or (text and SIGNATURE not in text and _OUR_FIELD not in text):
            raise WrongCall(f"{path} exists, and may be one of the job's own files. Remove it, or choose another path.")


def _fields(reduced: Reduced | None, output: Path) -> dict[str, Any]:
    names = "has_fix", "values", "calls", "trials", "versions", "notes"
    own = {"script": reduced and str(output), "lines": reduced and reduced.text.count("\n")}
    return {"status": "reduced" if reduced else "error", **own} | {each: getattr(reduced, each, None) for each in names}


def reduce(
    context: typer.Context,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="Write the script here.")] = Path(
        "repro.py"
    ),
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the Markdown for an issue here.")] = None,
    json: options.Json = None,
    kind: Annotated[str | None, typer.Option("--kind", metavar="KIND", help="Reduce a finding of this kind.")] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", callback=options.positive, help="Then write the best script so far.")
    ] = _DEFAULT_TIMEOUT,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="End the job after N steps.")] = None,
    torch: Annotated[
        str | None, typer.Option(metavar="[OLD,]NEW", help="Run it on this release, or reduce what two differ in.")
    ] = None,
    device: options.Device = "auto",
    named: options.With = None,
    index: options.Index = None,
    pre: options.Pre = False,
    torch_backend: options.TorchBackend = None,
    python: options.Python = None,
    cache_gb: options.CacheGb = None,
) -> None:
    """Make a small script that shows the same fault as the command after `--`."""
    from repros.base.secrets import Secrets
    from repros.cli.screen import out, status
    from repros.compare.recording import DEFAULT_STEPS
    from repros.reduce import commands
    from repros.reduce.leads import BY_KIND
    from repros.reduce.report import explanation, markdown
    from repros.releases.environments import Options
    from repros.releases.subjects.command import Command
    from repros.suite.report.terminal import say

    if not (words := context.meta.get("command")):
        raise WrongCall("Give the job's command after `--`, as in `repros reduce -o repro.py -- python train.py`.")
    if kind and kind not in BY_KIND:
        raise WrongCall(f"--kind {kind} cannot be reduced. Choose from: {', '.join(BY_KIND)}.")
    command, outputs = Command(words, None, timeout, steps or DEFAULT_STEPS), [*filter(None, [output, report, json])]
    _check_outputs(outputs, command.paths)
    how, seen = Options(device, named or (), index or (), pre, torch_backend, python, cache_gb), list["Record"]()
    reduced, error = None, None
    with status() as show, contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repros-reduce-")))
        try:
            first, second = sides(torch, [command], how, folder, show, stack)
            if first.python == second.python:
                reduced = commands.of_a_finding(first, [kind] if kind else list(BY_KIND), steps, seen.append)
            elif kind:
                raise WrongCall("--kind chooses among the findings on one release. Leave it out, or name one release.")
            else:
                reduced = commands.of_a_difference(first, second, seen.append)
        except NoAnswer as failure:
            error = str(failure)
    _check_outputs(outputs, command.paths)  # the job may have made one of them
    for each in seen[-1:]:
        say(out, Secrets(words).masked(explanation(each)) + "\n")
    if reduced:
        files.write_text(output, reduced.text)
        if report:
            files.write_text(report, markdown(reduced, seen[-1], Secrets(words)))
        fix = " With `fixed` it passes." if reduced.has_fix else " It takes no `fixed`."
        lines = count(reduced.text.count("\n"), "line")
        say(out, f"{reduced.text}\nWrote {output}: {lines}, which showed the same fault in a fresh process.{fix}")
        for note in reduced.notes:
            say(out, f"Note: {note}", "yellow")
    else:
        say(out, f"No script was written. {error}")
    if json:
        files.write_json(json, _fields(reduced, output) | {"finding": seen[-1] if seen else None, "error": error})
    raise typer.Exit(0 if reduced else NoAnswer.exit_code)
