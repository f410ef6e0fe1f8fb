"""Run scripts: many in forks of a warm Python, and the last in a fresh one."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from repros.base import interpreters, processes
from repros.base.errors import NoAnswer
from repros.base.processes import Finished
from repros.reduce.program import Raised

SCRIPT, CHANNEL = "repro.py", "REPROS_CHANNEL"
_FRESH_SECONDS = 300


@dataclass(frozen=True)
class Outcome:
    raised: Raised | None
    values: dict[str, list[list[float] | None]]  # of the tensors that the script has listed as `given` and `observed`


class Trials:
    def __init__(self, python: str, variables: Mapping[str, str], folder: Path) -> None:
        self._python, self._variables, self._folder = python, variables, folder
        self._seen: dict[tuple[str, bool], Outcome] = {}

    def __len__(self) -> int:
        return len(self._seen)

    @contextlib.contextmanager
    def warm(self) -> Iterator[Trials]:
        """That Python also ends if this process is killed, as its socket is closed then."""
        ours, theirs = socket.socketpair()
        # To ask CUDA for its devices in any other way would leave it of no use to a fork.
        own = {CHANNEL: str(theirs.fileno()), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        command = interpreters.command(self._python, "repros.reduce.inside.warm")
        with ours, ours.makefile("rw", encoding="utf-8") as self._channel:
            with theirs:
                process = processes.start(
                    command,
                    {**self._variables, **own},
                    subprocess.DEVNULL,
                    folder=self._folder,
                    pass_fds=[theirs.fileno()],
                )
            try:
                yield self
            finally:
                processes.kill_group(process.pid)
                process.wait()

    def run(self, script: str, fixed: bool = False) -> Outcome:
        if (script, fixed) not in self._seen:
            try:
                print(json.dumps([script, ["fixed"] * fixed]), file=self._channel, flush=True)
                raised, values = json.loads(self._channel.readline())
            except (OSError, ValueError):
                raise NoAnswer(
                    f"{self._python} ended while it tried scripts. Check that it can import torch."
                ) from None
            self._seen[script, fixed] = Outcome(raised and Raised(*raised), values)
        return self._seen[script, fixed]

    def fresh(self, script: str, fixed: bool = False) -> Finished:
        """As a reader would run it, in a folder that holds nothing else."""
        (self._folder / SCRIPT).write_text(script, encoding="utf-8")
        command = [self._python, SCRIPT, *["fixed"] * fixed]
        return processes.run(command, self._variables, _FRESH_SECONDS, folder=self._folder)
