"""`repros bisect`."""

from __future__ import annotations

import contextlib
from dataclasses import asdict
from typing import Annotated, Literal

import typer

from repros.base.errors import WrongCall
from repros.base.versions import installed
from repros.cli import options


def bisect(
    context: typer.Context,
    selector: Annotated[
        str | None, typer.Argument(metavar="[CASE[:VARIANT]]", help="Or give a command after `--`.")
    ] = None,
    package: Annotated[str, typer.Option(metavar="NAME", help="The package to bisect.")] = "torch",
    old: Annotated[str | None, typer.Option(metavar="VERSION", help="By default the oldest supported.")] = None,
    new: Annotated[str | None, typer.Option(metavar="VERSION", help="By default the newest.")] = None,
    torch: Annotated[
        str | None, typer.Option(metavar="VERSION", help="With --package: the torch to hold; by default this one.")
    ] = None,
    match: options.Match = None,
    explain: options.Explain = False,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Runs per release, to expose flakiness.")] = 1,
    confirm: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="More runs of each side of a boundary (default 4). Fewer risk a false one."
        ),
    ] = None,
    measure: Annotated[
        Literal["time", "memory"] | None, typer.Option(help="Bisect a command's time or peak memory.")
    ] = None,
    steps: options.Steps = None,
    device: options.Device = "auto",
    size: options.Size = "small",
    setup: options.SetupId = None,
    timeout: options.Timeout = None,
    json: options.Json = None,
    named: options.With = None,
    index: options.Index = None,
    pre: options.Pre = False,
    torch_backend: options.TorchBackend = None,
    python: options.Python = None,
    cache_gb: options.CacheGb = None,
) -> None:
    """Find the release that fixed or broke a case, or a command after `--`."""
    from packaging.utils import canonicalize_name

    from repros.base import files
    from repros.base.text import count, one_line
    from repros.cli.screen import out, status
    from repros.releases.bisect import Bisection, new_log_folder
    from repros.releases.bisect.conclusion import Probe
    from repros.releases.bisect.numbers import with_numbers
    from repros.releases.environments import Environments, Options
    from repros.releases.environments.indexes import selection
    from repros.releases.environments.indexes.release import Release
    from repros.releases.subjects.cases import Cases
    from repros.suite import catalog
    from repros.suite.choices import DEFAULT_TIMEOUT
    from repros.suite.report.terminal import say

    package = canonicalize_name(package)
    command = options.command_in(context, selector is not None, match, timeout, explain, steps, measure)
    if command is None and selector is None:
        raise WrongCall("Name a case, or give a command after `--`, such as `-- python train.py`.")
    subject = command or Cases(catalog.select_variant(selector or "", size, setup), timeout or DEFAULT_TIMEOUT)
    oldest = subject.oldest(package)
    if torch and package == "torch":
        raise WrongCall("--torch holds torch fixed while --package is bisected. For torch, use --old and --new.")
    files.check_writable(json, inputs=subject.paths)

    def save() -> None:
        if json:
            files.write_json(json, asdict(job.conclusion))

    def on_start(release: Release, left: int) -> None:
        say(out, f"{release} (about {count(left, 'step')} left)" if left else f"{release} again, to be sure", "bold")

    def on_probe(probe: Probe) -> None:
        say(out, f"  {probe.verdict} after {probe.seconds:.0f} s: {one_line(probe.detail, 300)}")
        with contextlib.suppress(WrongCall):  # the disk may have room again by the end
            save()

    how = Options(device, named or (), index or (), pre, torch_backend, python, cache_gb)
    with status() as show, Environments(how, show) as environments:
        releases = selection.between(environments.releases(package), old, new, pre, oldest)
        fixed = (torch or installed("torch")) if package != "torch" else None
        held = environments.one_torch(fixed) if fixed else None
        job = Bisection(
            environments, subject, releases, new_log_folder(environments), held, repeat, on_start, on_probe, confirm
        )
        say(out, f"{len(releases)} {package} releases on {environments.device.type}; logs in {job.logs}")
        for warning in (shown := environments.warnings):
            say(out, f"Warning: {warning}", "yellow")
        job.run()
        conclusion = job.conclusion = with_numbers(job)
    for warning in (each for each in conclusion.warnings if each not in shown):
        say(out, f"Warning: {warning}", "yellow")
    say(out, f"\nResult: {conclusion.status}", "bold")
    say(out, conclusion.summary)
    save()
    raise typer.Exit(0 if conclusion.status == "found" else 3)
