"""`repros explain`. It needs neither typer nor rich, so it also runs where only torch is installed."""

from __future__ import annotations

import argparse
import contextlib
import importlib.machinery
import importlib.util
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from repros import files, interpreters
from repros.errors import WrongCall
from repros.explainer import require_torch, spool
from repros.versions import installed

SUMMARY = "Run a training script, and name the line that spoiled its backward."
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _parse(arguments: Sequence[str]) -> tuple[Path | None, list[str]]:
    """Our options end at the script or at -m, as Python's own do."""
    parser = argparse.ArgumentParser(
        "repros explain",
        usage="repros explain [--json FILE] (SCRIPT | -m MODULE) [ARG...]",
        description=SUMMARY,
        epilog="Findings go to standard error. The exit code is 1 if there is one, and otherwise the script's own.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings here")
    ours = 0
    while ours < len(arguments) and arguments[ours].startswith("-") and arguments[ours] not in ("-m", "--"):
        ours += 2 if arguments[ours] == "--json" else 1
    target = list(arguments[ours:])
    return parser.parse_args(arguments[:ours]).json, target[1:] if target[:1] == ["--"] else target


def _module_exists(name: str) -> bool:
    """Without importing its parents, which would run the user's code twice."""
    top, *parts = name.split(".")
    spec = importlib.util.find_spec(top) if top else None
    for part in parts:
        spec = spec and importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def _check_target(target: list[str]) -> None:
    if not target or target == ["-m"]:
        raise WrongCall("Name what to run: `repros explain train.py ARGS`, or `repros explain -m MODULE ARGS`.")
    if target[0] == "-m":
        sys.path.insert(0, os.getcwd())
        if not _module_exists(target[1]):
            raise WrongCall(f"There is no module named {target[1]!r}. Check the name, or give a script's path.")
    elif not os.path.isfile(target[0]):
        hint = "Leave out `python`." if target[0].startswith("python") else "Check the path, or use -m for a module."
        raise WrongCall(f"There is no script at {target[0]}. {hint}")


def _supervise(command: list[str]) -> int:
    """The script gets a process of its own, so that its findings outlive a crash or os._exit."""
    process = subprocess.Popen(command, close_fds=False)
    for number in _FORWARDED:
        signal.signal(number, lambda received, _: process.send_signal(received))
    # A terminal sends Ctrl-C to the script as well, and it must not get it twice.
    signal.signal(signal.SIGINT, lambda received, _: None if _has_terminal() else process.send_signal(received))
    return process.wait()


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def explain(arguments: Sequence[str]) -> int:
    json, target = _parse(arguments)
    _check_target(target)
    files.check_writable(json, inputs=target)
    require_torch(installed("torch"))
    with spool.opened() as folder:
        code = _supervise([*interpreters.command(sys.executable, "repros.explainer.script"), str(folder), *target])
        with spool.collected(folder) as (everything, news):
            if news.findings or (not everything.findings and os.environ.get("LOCAL_RANK", "0") == "0"):
                print(f"\n{news}", file=sys.stderr, flush=True)
            if json:
                spool.save(json, everything)
    if everything.findings:
        return 1
    if code < 0:  # die of the same signal
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code
