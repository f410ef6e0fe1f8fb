"""The requests that a caller sends to a worker. Each says what the reply is.

They are pickled. Both sides run this copy of the code, but perhaps on different Pythons, so a path goes as text: the
module of `Path` differs between versions. In place of any reply, a worker may send a `NoAnswer`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from repros.harness.setups import Setup
from repros.suite.catalog.trial import Trial
from repros.suite.execution.machine import Machine


@dataclass(frozen=True)
class Probe:
    """Find the device. The reply is a `Machine`."""

    device: str


@dataclass(frozen=True)
class Preload:
    """Import once what each rank would otherwise import for itself. There is no reply."""

    libraries: Sequence[str]
    compiles: bool
    gpus: int

    @classmethod
    def of(cls, trials: Sequence[Trial], gpus: int) -> Preload:
        libraries = sorted({library for trial in trials for library in trial.libraries})
        return cls(libraries, any(trial.compiles for trial in trials), gpus)


@dataclass(frozen=True)
class Fork:
    """Become two workers. The new one replies with its pid, on the connection that follows this request."""

    folder: str
    log: str


@dataclass(frozen=True)
class RunTrial:
    """The reply is a `Result`."""

    path: str
    text: str  # of the case file, so that the worker runs exactly what the caller read
    variant: str
    setup: Setup
    machine: Machine
    slot: int
    timeout: float
    explain: bool
    processes: str  # "kept" or "fresh"


Request = Probe | Preload | Fork | RunTrial
