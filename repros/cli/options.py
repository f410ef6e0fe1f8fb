"""Options that several commands share, so that each is spelled once."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from repros.base.errors import WrongCall
from repros.suite import choices

if TYPE_CHECKING:
    from repros.releases.subjects.command import Command


def positive(option: typer.CallbackParam, value: float | None) -> float | None:
    return choices.check_positive(option.opts[0], value)


def _building(*names: str, **options: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Environments", **options)


Selectors = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CASE[:VARIANT]]...", help="Case names or case files; by default every case."),
]
Device = Annotated[choices.Device, typer.Option(help="auto takes CUDA when there is a GPU.")]
Size = Annotated[choices.Size, typer.Option(help="reported uses the report's own tensor sizes.")]
Processes = Annotated[
    choices.Processes,
    typer.Option(help="Ranks that live from trial to trial, or new ones for each. auto keeps them for built-in cases."),
]
Candidates = Annotated[
    bool, typer.Option("--candidates", help="Also run the variants that have never run on the device that they need.")
]
SetupId = Annotated[str | None, typer.Option("--setup", metavar="ID", help="Only this setup, such as fp32-1rank.")]
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the results here.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", callback=positive, help="Limit for a setup (default 120) or a command (1800)."),
]
Steps = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Compare the numbers of so many training steps (default 20).")
]
Match = Annotated[str | None, typer.Option(metavar="REGEX", help="A failure counts only if its output matches.")]
Explain = Annotated[bool, typer.Option("--explain", help="Judge the command by what `repros explain` finds in it.")]
Versions = Annotated[
    str, typer.Option("--torch", metavar="VERSIONS", help="A list, a specifier such as '>=2.4', minors or latest.")
]
With = Annotated[list[str] | None, _building("--with", metavar="REQUIREMENT", help="Install this too. Repeatable.")]
Index = Annotated[list[str] | None, _building("--index", metavar="URL", help="Look here before the configured index.")]
Pre = Annotated[bool, _building("--pre", help="Include pre-releases and nightlies.")]
TorchBackend = Annotated[str | None, _building(metavar="NAME", help="uv's choice of build: cpu, cu126, auto, ...")]
Python = Annotated[str | None, _building(metavar="VERSION|PATH", help="Use this Python for every release.")]
CacheGb = Annotated[float | None, _building(metavar="GB", callback=positive, help="Disk budget (default 25).")]


class WithCommand(TyperCommand):
    """Keeps what follows `--` apart from the case names before it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta["command"] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


def command_in(
    context: typer.Context,
    has_case: bool,
    match: str | None,
    timeout: float | None,
    explain: bool,
    steps: int | None,
    measure: str | None = None,
) -> Command | None:
    from repros.compare.recording import DEFAULT_STEPS
    from repros.releases.subjects.command import DEFAULT_TIMEOUT, Command
    from repros.releases.subjects.explained import Explained
    from repros.releases.subjects.measured import Measured

    arguments = context.meta.get("command")
    if arguments is None:
        given = {"--explain": explain, "--match": match is not None, "--measure": measure, "--steps": steps}
        if flag := next((name for name, value in given.items() if value), None):
            raise WrongCall(f"{flag} is for a command after `--`; a case has its own signature. Leave it out.")
        return None
    if explain and match is not None:
        raise WrongCall("--explain judges a command by its findings, and --match by its output. Give one of them.")
    if measure and (explain or match is not None):
        raise WrongCall("--measure judges a command that passes, and --explain and --match one that fails. Give one.")
    if steps and (measure or explain):
        raise WrongCall("--steps is for comparing numbers, which --explain and --measure do not do. Leave it out.")
    if has_case or not arguments:
        raise WrongCall("Give either a case, or a command after `--`, such as `-- python train.py`.")
    try:
        pattern = None if match is None else re.compile(match, re.MULTILINE)
    except (re.error, RecursionError, OverflowError) as error:
        raise WrongCall(f"--match is not a regular expression: {error}. Put a backslash before [ and (.") from None
    facts = arguments, pattern, timeout or DEFAULT_TIMEOUT, steps or DEFAULT_STEPS
    command = Measured(*facts, measure) if measure else (Explained if explain else Command)(*facts)
    command.check()
    return command
