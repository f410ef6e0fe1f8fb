"""`repros explain`. It needs neither typer nor rich, so it also runs where only torch is installed."""

from __future__ import annotations

import argparse
import contextlib
import importlib.machinery
import importlib.util
import os
import resource
import signal
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from repros.base import files
from repros.base.errors import NoAnswer, WrongCall
from repros.base.text import printable
from repros.base.versions import installed
from repros.explainer import detectors, require_torch
from repros.explainer.explanation import say
from repros.explainer.job.outside import Job
from repros.explainer.settings import STALL_SECONDS, Settings, steps

SUMMARY = "Run a training script, and name the line that breaks its training."
_WITH_A_VALUE = ("--json", "--only", "--ignore", "--closely", "--stall")


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our options end at the script or at -m, as Python's own do."""
    parser = argparse.ArgumentParser(
        "repros explain",
        usage="repros explain [OPTION...] (SCRIPT | -m MODULE | COMMAND) [ARG...]",
        description=f"{SUMMARY} COMMAND is one that a package installed, such as torchrun, accelerate or pytest.",
        epilog="Findings go to standard error. The exit code is 1 if there is one, and otherwise the script's own. "
        "If that is 0 but explain itself failed, it is 3.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep the findings here, as they are made")
    kinds = ", ".join(detectors.KINDS)
    parser.add_argument("--only", action="append", metavar="KIND,...", help=f"check only these of: {kinds}")
    parser.add_argument("--ignore", action="append", metavar="KIND,...", help="do not check these")
    parser.add_argument("--closely", metavar="STEPS", help="watch every operator in these steps too: 40, 40-45 or all")
    stall = "warn when a rank has waited this long for another (default: %(default).0f)"
    parser.add_argument("--stall", type=float, default=STALL_SECONDS, metavar="SECONDS", help=stall)
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a warning too")
    ours = 0
    while ours < len(arguments) and arguments[ours].startswith("-") and arguments[ours] not in ("-m", "--"):
        ours += 2 if arguments[ours] in _WITH_A_VALUE else 1
    target = list(arguments[ours:])
    return parser.parse_args(arguments[:ours]), target[1:] if target[:1] == ["--"] else target


def _module_exists(name: str) -> bool:
    """Without importing its parents, which would run the user's code twice."""
    top, *parts = name.split(".")
    spec = importlib.util.find_spec(top) if top else None
    for part in parts:
        spec = spec and importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def _for_python(target: list[str]) -> list[str]:
    """The interpreter's arguments."""
    if not target or target == ["-m"]:
        raise WrongCall("Name what to run: `repros explain train.py ARGS`, or `repros explain -m MODULE ARGS`.")
    if target[0] == "-m":
        path = list(sys.path)
        sys.path.insert(0, os.getcwd())
        exists, sys.path[:] = _module_exists(target[1]), path
        if not exists:
            raise WrongCall(f"There is no module named {target[1]!r}. Check the name, or give a script's path.")
        return target
    if os.path.isfile(target[0]):
        return ["--", *target] if target[0].startswith("-") else target
    command = os.path.join(sysconfig.get_path("scripts"), target[0])
    if os.path.isfile(command) and metadata.entry_points(group="console_scripts", name=target[0]):
        return [command, *target[1:]]
    hint = "Leave out `python`." if target[0].startswith("python") else "Check the path, or use -m for a module."
    raise WrongCall(f"There is no script at {target[0]}. {hint}")


def _die_of(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file would replace the script's
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def explain(arguments: Sequence[str]) -> int:
    options, target = _parse(arguments)
    settings = Settings(tuple(detectors.chosen(options.only, options.ignore)), steps(options.closely), options.stall)
    job = Job([sys.executable, *_for_python(target)], settings, options.json)
    files.check_writable(options.json, inputs=target)
    require_torch(installed("torch"))
    code, explanation = job.run()
    if job.save_error:
        say(f"repros: {printable(str(job.save_error))}")
    if explanation and (explanation.findings or (options.strict and explanation.warnings)):
        return 1
    if code < 0:
        _die_of(-code)
    if code or job.save_error:
        return code or WrongCall.exit_code
    return NoAnswer.exit_code if explanation and explanation.is_broken and not explanation.failure else 0
