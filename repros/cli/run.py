"""`repros run`."""

from __future__ import annotations

import contextlib
from typing import Annotated

import typer

from repros.base.errors import NoAnswer, WrongCall
from repros.cli import options


def _worker_count(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal() or not 0 < int(text) <= 256:
        raise WrongCall(f"-n {text} is not a number of workers. Give one from 1 to 256, or auto.")
    return int(text)


def run(
    context: typer.Context,
    selectors: options.Selectors = None,
    device: options.Device = "auto",
    size: options.Size = "small",
    setup: options.SetupId = None,
    timeout: options.Timeout = None,
    json: options.Json = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show every setup.")] = False,
    workers: Annotated[str, typer.Option("--workers", "-n", metavar="N|auto", help="Workers side by side.")] = "auto",
    processes: options.Processes = "auto",
    candidates: options.Candidates = False,
) -> None:
    """Reproduce the failures and verify their fixes on the installed torch."""
    from repros.base import files
    from repros.cli.screen import out, status
    from repros.suite import catalog
    from repros.suite.choices import DEFAULT_TIMEOUT
    from repros.suite.report import result_file, terminal
    from repros.suite.results import Batch, Result, exit_code
    from repros.suite.runner import Suite
    from repros.suite.runner.side_by_side import run_side_by_side, workers_for

    asked = _worker_count(workers)
    trials = catalog.select(selectors or (), size, setup, candidates)
    files.check_writable(json, inputs={trial.path for trial in trials})
    with Suite(device, timeout=timeout or DEFAULT_TIMEOUT, processes=processes) as suite, status() as show:
        show("importing torch")
        batch = Batch.on(suite.machine)
        if json:  # as the command ends, however it does, so that a full disk costs no verdict
            context.call_on_close(lambda: result_file.save(json, [batch]))
        terminal.say(out, str(suite.machine), "bold")
        done: dict[int, Result] = {}
        printed = 0
        arrivals = run_side_by_side(suite, trials, workers_for(suite.machine, trials, asked))
        try:
            with contextlib.closing(arrivals):
                for position, result in arrivals:
                    done[position] = result
                    show(f"running {result.case} | {len(done)}/{len(trials)} done")
                    while verbose and printed in done:
                        terminal.print_result(out, done[printed])
                        printed += 1
        finally:
            batch.results = [done[position] for position in sorted(done)]
            stopped = f"the run stopped after {len(done)} of {len(trials)} setups"
            batch.conclude(stopped if len(done) < len(trials) else "")
    terminal.print_summary(out, batch.results)
    if not batch.ran and not batch.untested:
        raise NoAnswer("Everything was skipped, so nothing was tested. The lines above say what it needs.")
    raise typer.Exit(exit_code([batch]))
