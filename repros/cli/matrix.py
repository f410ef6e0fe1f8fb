"""`repros matrix`, `repros report` and `repros releases`."""

from __future__ import annotations

import contextlib
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from repros.base.errors import WrongCall
from repros.cli import options


def matrix(
    context: typer.Context,
    torch: options.Versions,
    selectors: options.Selectors = None,
    device: options.Device = "auto",
    size: options.Size = "small",
    setup: options.SetupId = None,
    match: options.Match = None,
    explain: options.Explain = False,
    steps: options.Steps = None,
    timeout: options.Timeout = None,
    json: options.Json = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume an interrupted run.")] = False,
    processes: options.Processes = "auto",
    candidates: options.Candidates = False,
    named: options.With = None,
    index: options.Index = None,
    pre: options.Pre = False,
    torch_backend: options.TorchBackend = None,
    python: options.Python = None,
    cache_gb: options.CacheGb = None,
) -> None:
    """Run cases, or a command after `--`, on several torch releases."""
    from repros.base import files
    from repros.base.text import count
    from repros.cli.screen import out, status
    from repros.releases.environments import Environments, Options
    from repros.releases.matrix import UNFINISHED, Matrix
    from repros.releases.subjects.cases import Cases
    from repros.suite import catalog
    from repros.suite.choices import DEFAULT_TIMEOUT
    from repros.suite.report import grid, result_file, terminal
    from repros.suite.results import Batch, exit_code

    command = options.command_in(context, bool(selectors), match, timeout, explain, steps)
    trials = [] if command else catalog.select(selectors or (), size, setup, candidates)
    if command and processes != "auto":
        raise WrongCall("--processes is for cases; a command starts its own. Leave it out.")
    if command and candidates:
        raise WrongCall("--candidates is for cases, and a command has none. Leave it out.")
    subject = command or Cases(trials, timeout or DEFAULT_TIMEOUT, processes)
    files.check_writable(json, inputs=subject.paths)
    saved_at = 0.0

    def on_progress(batch: Batch) -> None:
        nonlocal saved_at
        finished = batch.untested != UNFINISHED
        if finished:
            terminal.say(out, f"torch {batch.label}: {'untested' if batch.untested else grid.tally(batch.results)}")
        else:
            show(f"running on torch {batch.label} | {grid.tally(batch.results)}")
        if json and (finished or time.monotonic() - saved_at > 5):  # the whole file is rewritten each time
            with contextlib.suppress(WrongCall):  # the disk may have room again by the end
                result_file.save(json, batches)
            saved_at = time.monotonic()

    def save() -> None:
        if json and any(batch.results for batch in batches):
            result_file.save(json, batches)

    how = Options(device, named or (), index or (), pre, torch_backend, python, cache_gb)
    with status() as show, Environments(how, show) as environments:
        chosen = environments.torch_releases(torch)
        terminal.say(out, f"{count(len(chosen), 'torch release')} on {environments.device.type}", "bold")
        for warning in environments.warnings:
            terminal.say(out, f"Warning: {warning}", "yellow")
        job = Matrix(environments, subject, on_progress, resume=not fresh, output=json)
        batches = [job.blank(release) for release in chosen]
        context.call_on_close(save)  # however the command ends, and last, so that a full disk costs no verdict
        job.run(chosen, batches)
    terminal.print_grid(out, grid.arrange(batches))
    raise typer.Exit(exit_code(batches))


def report(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Result files from run, matrix or pytest.")],
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write Markdown for a job summary.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
) -> None:
    """Merge result files into one table of cases by releases."""
    from repros.base import files
    from repros.cli.screen import out
    from repros.suite.report import grid, page, result_file, terminal
    from repros.suite.report import markdown as markdown_report
    from repros.suite.results import exit_code

    taken = {path.resolve() for path in paths}
    for output in filter(None, (markdown, html)):
        if output.resolve() in taken:
            raise WrongCall(f"{output} is named twice, and would be overwritten. Choose another path.")
        taken.add(output.resolve())
    files.check_writable(markdown, html)
    table = grid.arrange(batch for path in paths for batch in result_file.load(path))
    for path, render in (html, page.render), (markdown, markdown_report.render):
        if path:  # after the table, and each even if the other cannot be written
            context.call_on_close(partial(files.write_text, path, render(table)))
    terminal.print_grid(out, table)
    raise typer.Exit(exit_code([column.batch for column in table.columns]))


def releases(torch: options.Versions = "minors", index: options.Index = None, pre: options.Pre = False) -> None:
    """Print the torch releases that --torch would choose, one per line."""
    from repros.releases.environments import Environments, Options

    for release in Environments(Options("cpu", indexes=index or (), pre=pre)).torch_releases(torch):
        print(release.version)
