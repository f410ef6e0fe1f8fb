"""Run one side, and read what it has recorded."""

from __future__ import annotations

import functools
import pickle
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from repros.base.errors import NoAnswer
from repros.base.exits import ending
from repros.base.secrets import Secrets
from repros.base.text import last_part, printable
from repros.compare import recording
from repros.compare.recording import PLAN, Plan, Process
from repros.watch.job import startup, unattended
from repros.watch.job.collector import Task
from repros.watch.job.limit import Limit
from repros.watch.job.link import Message

_OUTPUT_SHOWN = 1500


class _NoSteps(NoAnswer):
    """The job ended well, and trained nothing."""


@dataclass(frozen=True, eq=False)
class Side:
    label: str  # as in "torch 2.13.0"
    words: Sequence[str]
    variables: Mapping[str, str]
    folder: Path  # for its recordings
    steps: int
    timeout: float
    on_status: Callable[[str], object] = lambda _: None
    python: str = sys.executable  # of its environment

    @functools.cached_property
    def recorded(self) -> list[Process]:
        return self.run("recording")

    def trains(self) -> bool:
        try:
            return bool(self.recorded)
        except _NoSteps:
            return False

    def run(self, purpose: str, plan: Plan | None = None, steps: int | None = None) -> list[Process]:
        """Raises `NoAnswer` if it fails or takes no step."""
        self.on_status(f"{purpose}: {self.label}")
        try:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            (folder / PLAN).write_bytes(pickle.dumps(plan or Plan(), 4))
            self._execute(folder, Limit(steps or self.steps))
        except OSError as error:
            raise NoAnswer(f"{self.label} could not be recorded: {error}. Check the room in {self.folder}.") from None
        if found := recording.load(folder):
            return found
        raise _NoSteps(f"{self.label} took no training step. Give a command that runs a backward in Python.")

    def _execute(self, folder: Path, limit: Limit) -> None:
        errors: list[str] = []

        def on_message(message: Message) -> None:
            errors.extend(message["notes"] if message.get("broken") else ())

        task = Task("repros.compare.inside.task:watch", str(folder))
        variables = {"PYTHONHASHSEED": "0", **self.variables, startup.SEEDS: "1"}
        finished, peers = unattended.run(self.words, variables, task, on_message, limit, self.timeout)
        raised = [peer.raised for peer in peers if peer.raised and peer.steps]  # a shell may hide that
        if finished.code is None:
            failure = f"was still running after {self.timeout:g} s. Give fewer --steps, or raise --timeout"
        elif finished.code and not (limit.has_killed and finished.code == -signal.SIGKILL):
            failure = f"failed: it {ending(finished.code)}"
        elif raised:
            failure = f"failed: it ran a Python that raised {raised[0]}"
        elif errors:
            raise NoAnswer(f"{self.label} could not be recorded. {errors[0]}")
        else:
            return
        output = last_part(Secrets(self.words).masked(printable(finished.output)).strip(), _OUTPUT_SHOWN)
        raise NoAnswer(f"{self.label} {failure}." + (f" Its output ends:\n{output}" if output else ""))


def discard(run: Sequence[Process]) -> None:
    shutil.rmtree(run[0].path.parent, ignore_errors=True)
