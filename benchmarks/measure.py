"""What the benchmarks share: timing, and a table that sets each figure beside its baseline and target."""

from __future__ import annotations

import contextlib
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
REPROS = [sys.executable, "-m", "repros"]
Command = Sequence[str | Path]


def call(command: Command) -> None:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(works: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 1) -> dict[str, float]:
    """The contenders take turns, so that a busy moment on the machine costs them all alike."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(warm_up + rounds)]
    return {name: statistics.median(each[name] for each in times[warm_up:]) for name in works}


def command_medians(commands: Mapping[str, Command], rounds: int) -> dict[str, float]:
    return medians({name: partial(call, command) for name, command in commands.items()}, rounds)


def peak_memory(command: Command) -> int:
    """The most bytes that a process tree held. Pages that forks share count once."""
    process, peak = psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}")
    return peak


class Table:
    """Prints Markdown rows as they are measured. Exits with 1 if a target was missed."""

    def __enter__(self) -> Table:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every import would be timed with its compilation
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", end=", ")
        print(f"torch {version('torch')}\n\n| What | Measured | Baseline | Target | |\n| --- | --- | --- | --- | --- |")
        self._missed = False
        return self

    def row(self, what: str, measured: str, baseline: str, target: str, met: bool | None) -> None:
        """`met` is None where there is no target."""
        verdict = {True: "met", False: "MISSED", None: ""}[met]
        print(f"| {what} | {measured} | {baseline} | {target} | {verdict} |", flush=True)
        self._missed |= verdict == "MISSED"

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and self._missed:
            sys.exit(1)
