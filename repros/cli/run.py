"""`repros run`."""

from __future__ import annotations

from typing import Annotated

import typer

from repros.cli import options


def run(
    selectors: options.Selectors = None,
    device: options.Device = options.Devices.auto,
    size: options.Size = options.Sizes.small,
    setup: options.SetupId = None,
    timeout: options.Timeout = None,
    json: options.Json = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show every setup.")] = False,
) -> None:
    """Reproduce the failures and verify their fixes on the installed torch."""
    from repros import catalog, files
    from repros.cli.screen import out, status
    from repros.errors import NoAnswer
    from repros.report import result_file, terminal
    from repros.results import Batch, exit_code
    from repros.suite import DEFAULT_TIMEOUT, Suite

    trials = catalog.select(selectors or (), size.value, setup)
    files.check_writable(json, inputs={trial.path for trial in trials})
    with Suite(device.value, timeout=timeout or DEFAULT_TIMEOUT) as suite, status() as show:
        show("importing torch")
        batch = Batch.on(suite.machine)
        terminal.say(out, str(suite.machine), "bold")
        try:
            for number, trial in enumerate(trials, start=1):
                show(f"running {trial.case.name} | {number}/{len(trials)} {trial.id}")
                batch.results.append(suite.run(trial))
                if verbose:
                    terminal.print_result(out, batch.results[-1])
        finally:
            if len(batch.results) < len(trials):
                batch.untested = f"the run stopped after {len(batch.results)} of {len(trials)} setups"
            if json:
                result_file.save(json, [batch])
    terminal.print_summary(out, batch.results)
    if not batch.ran:
        raise NoAnswer("Everything was skipped, so nothing was tested. The lines above say what it needs.")
    raise typer.Exit(exit_code([batch]))
