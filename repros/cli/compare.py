"""`repros compare`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from repros.base.errors import NoAnswer, WrongCall
from repros.cli import options

if TYPE_CHECKING:
    from repros.compare.sides import Side
    from repros.releases.environments import Options
    from repros.releases.subjects.command import Command

Status = Callable[[str], None]
_EXAMPLE = "`-- python train.py`, or `-- python train.py --vs python train.py --compile`"


def _commands(words: list[str]) -> list[list[str]]:
    at = words.index("--vs") if "--vs" in words else len(words)
    commands = [words[:at], words[at + 1 :]] if "--vs" in words else [words]
    if not all(commands) or "--vs" in words[at + 1 :]:
        raise WrongCall(f"Give one command after `--`, or two with --vs between them: {_EXAMPLE}.")
    return commands


def _labels(commands: Sequence[Command]) -> list[str]:
    return [f"the {each} {'command' if len(commands) == 2 else 'run'}" for each in ("first", "second")]


def _sides_here(commands: Sequence[Command], how: Options, folder: Path, show: Status) -> list[Side]:
    from repros.cli.launch import command_for
    from repros.compare.sides import Side
    from repros.releases.environments import device

    if flags := how.arguments():
        raise WrongCall(f"{flags[0]} is for an environment that repros builds. Give --torch too, or leave it out.")
    variables = dict(os.environ) | ({} if how.device == "auto" else {"REPROS_DEVICE": device.resolve(how.device).type})
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if how.device == "cpu" else {}
    return [
        Side(label, command_for(["--", *each.words]), variables, folder, each.steps, each.timeout, show)
        for label, each in zip(_labels(commands), (commands[0], commands[-1]), strict=True)
    ]


def _sides_on(
    torch: str, commands: Sequence[Command], how: Options, folder: Path, show: Status, stack: contextlib.ExitStack
) -> list[Side]:
    from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN
    from repros.releases.environments import Environments
    from repros.releases.subjects.compared import can_compare, side_in

    for command in commands:
        command.check()
    environments, parts = stack.enter_context(Environments(how, show)), torch.split(",")
    # Plain versions stay in the order given, which is that of the commands.
    is_listed = all(each.strip()[:1].isdecimal() or each.strip() == "latest" for each in parts)
    releases = list(map(environments.one_torch, parts)) if is_listed else environments.torch_releases(torch)
    if len(releases) > 2:
        raise WrongCall(f"--torch {torch!r} names {len(releases)} releases. Name two, or use `repros matrix`.")
    if not all(can_compare(str(each.version)) for each in releases):
        raise WrongCall(f"This needs torch {OLDEST_TORCH_TO_EXPLAIN} or later. Name newer releases with --torch.")
    labels = list(map(str, releases)) if releases[0] != releases[-1] else _labels(commands)
    built = [stack.enter_context(environments.open(each, then=releases[-1])) for each in releases]
    return [side_in(built[at], labels[at], commands[at], folder, show) for at in (0, -1)]


def sides(
    torch: str | None,
    commands: Sequence[Command],
    how: Options,
    folder: Path,
    show: Status,
    stack: contextlib.ExitStack,
) -> list[Side]:
    """On the releases that `torch` names, or else in this environment."""
    return _sides_on(torch, commands, how, folder, show, stack) if torch else _sides_here(commands, how, folder, show)


def compare(
    context: typer.Context,
    torch: Annotated[
        str | None, typer.Option(metavar="OLD,NEW", help="Two releases to compare, or one to run both sides on.")
    ] = None,
    steps: options.Steps = None,
    json: options.Json = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", callback=options.positive, help="Limit for each run (default 1800)."),
    ] = None,
    device: options.Device = "auto",
    named: options.With = None,
    index: options.Index = None,
    pre: options.Pre = False,
    torch_backend: options.TorchBackend = None,
    python: options.Python = None,
    cache_gb: options.CacheGb = None,
) -> None:
    """Find where two runs part: a command after `--` on two releases, against another after --vs, or against itself."""
    from repros.base import files
    from repros.cli.screen import out, status
    from repros.compare import comparison
    from repros.compare.recording import DEFAULT_STEPS
    from repros.releases.environments import Options
    from repros.releases.subjects.command import DEFAULT_TIMEOUT, Command
    from repros.suite.report.terminal import say

    limits = timeout or DEFAULT_TIMEOUT, steps or DEFAULT_STEPS
    commands = [Command(each, None, *limits) for each in _commands(context.meta.get("command") or [])]
    files.check_writable(json, inputs=[path for each in commands for path in each.paths])
    how = Options(device, named or (), index or (), pre, torch_backend, python, cache_gb)
    with status() as show, contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repros-compare-")))
        try:
            first, second = sides(torch, commands, how, folder, show, stack)
        except NoAnswer as error:
            result = comparison.failed(error, [])
        else:
            is_one_job = (first.words, first.variables) == (second.words, second.variables)
            result = comparison.compare(first, second, is_one_job)
    say(out, str(result))
    if json:
        files.write_json(json, asdict(result))
    raise typer.Exit(result.exit_code)
