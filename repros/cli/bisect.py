"""`repros bisect`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from repros.cli import options
from repros.errors import WrongCall
from repros.versions import OLDEST_TORCH, installed, release

if TYPE_CHECKING:
    from repros.catalog.trial import Trial
    from repros.releases.bisect import Bisection


def _trials(selector: str | None, size: str, setup: str | None) -> list[Trial]:
    from repros import catalog

    if selector is None:
        raise WrongCall("Name a case, or give a command after `--`, such as `-- python train.py`.")
    return catalog.select_variant(selector, size, setup)


def _oldest(package: str, trials: list[Trial]) -> str | None:
    """Where the supported range of `package` starts for this subject."""
    needed = [need for trial in trials for need in trial.variant.needs if need.name == package]
    if trials and package != "torch" and not needed:
        users = [v.name for v in trials[0].case.variants if any(need.name == package for need in v.needs)]
        hint = f"Name a variant that does: {', '.join(users)}." if users else "Bisect a command instead."
        raise WrongCall(f"{trials[0].case.name}:{trials[0].variant.name} does not use {package}. {hint}")
    bounds = [need.since for need in needed if need.since] + [OLDEST_TORCH] * (package == "torch")
    return max(bounds, key=release, default=None)


def _describe(job: Bisection, timeout: float | None) -> tuple[str, str]:
    """The subject's name, and the command that repeats the bisection."""
    from repros import catalog
    from repros.releases.command import Command

    first, last, device = job.releases[0], job.releases[-1], job.environments.device.type
    flags = ["--package", first.package] if first.package != "torch" else []
    flags += ["--old", str(first.version), "--new", str(last.version), *job.environments.options.arguments()]
    flags += ["--torch", str(job.held.version)] if job.held else []
    flags += ["--repeat", str(job.repeat)] if job.repeat > 1 else []
    flags += ["--timeout", f"{timeout:g}"] if timeout else []
    if isinstance(job.subject, Command):
        flags += ["--device", device, *(["--match", job.subject.match.pattern] if job.subject.match else [])]
        name = shlex.join(job.subject.arguments)
        return name, f"repros bisect {shlex.join(flags)} -- {name}"
    trial = job.subject.trials[0]
    return trial.name, f"repros bisect {catalog.arguments_for(trial, device)} {shlex.join(flags)}"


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
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Runs per release, to expose flakiness.")] = 1,
    device: options.Device = options.Devices.auto,
    size: options.Size = options.Sizes.small,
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

    from repros import files
    from repros.cli.screen import out, status
    from repros.releases import selection
    from repros.releases.bisect import Bisection, Finding, Variant
    from repros.releases.environments import Environments, Options
    from repros.releases.paragraph import paragraph
    from repros.report.grid import count
    from repros.report.terminal import say
    from repros.suite import DEFAULT_TIMEOUT
    from repros.text import one_line

    package = canonicalize_name(package)
    command = options.command_in(context, selector is not None, match, timeout)
    trials = [] if command else _trials(selector, size.value, setup)
    oldest = _oldest(package, trials)
    if torch and package == "torch":
        raise WrongCall("--torch holds torch fixed while --package is bisected. For torch, use --old and --new.")
    files.check_writable(json, inputs=command.arguments if command else [trials[0].path])

    def save(finding: Finding) -> None:
        if json:
            files.write_json(json, asdict(finding))

    def on_probe(finding: Finding) -> None:
        probe = finding.probes[-1]
        say(out, f"  {probe.verdict} after {probe.seconds:.0f} s: {one_line(probe.detail, 300)}")
        save(finding)

    with status() as show:
        how = Options(device.value, named or (), index or (), pre, torch_backend, python, cache_gb)
        environments = Environments(how, show)
        releases = selection.between(environments.releases(package), old, new, pre, oldest)
        fixed = (torch or installed("torch")) if package != "torch" else None
        job = Bisection(
            environments,
            command or Variant(trials, timeout or DEFAULT_TIMEOUT),
            releases,
            held=environments.one_torch(fixed) if fixed else None,
            repeat=repeat,
            on_start=lambda each, left: say(out, f"{each} (about {count(left, 'step')} left)", "bold"),
            on_probe=on_probe,
        )
        say(out, f"{len(releases)} {package} releases on {environments.device.type}; logs in {job.logs}")
        finding = job.run()
    subject, again = _describe(job, timeout)
    finding.summary = paragraph(finding, subject, str(job.held) if job.held else None, again)
    save(finding)
    for warning in finding.warnings:
        say(out, f"Warning: {warning}", "yellow")
    say(out, f"\nResult: {finding.status}", "bold")
    say(out, finding.summary)
    raise typer.Exit(0 if finding.status == "found" else 3)
