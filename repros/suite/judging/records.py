"""What a verdict needs from one process's training."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor

from repros.suite.judging.measures import difference, is_finite

_PACKAGES = "harness", "suite/catalog", "suite/judging", "suite/worker"
_OURS = tuple(f"{Path(__file__).parents[2] / package}/" for package in _PACKAGES)


@dataclass(frozen=True)
class Raised:
    types: tuple[str, ...]  # the class and its bases
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OURS)]
        return cls(tuple(base.__name__ for base in type(error).__mro__), str(error), "".join(report.format()))

    def __str__(self) -> str:
        return f"{self.types[0]}: {self.message}"


@dataclass(frozen=True)
class Update:
    """How one tensor moved. Its value alone would hide a small step."""

    before: Tensor
    after: Tensor

    @property
    def change(self) -> Tensor:
        return difference(self.after, self.before).masked_fill(self.after.isnan() & self.before.isnan(), 0)

    @property
    def is_finite(self) -> bool:
        """Elements that were non-finite from the start, as in a mask, do not count."""
        return is_finite(self.after) or is_finite(self.change)


@dataclass(frozen=True)
class Step:
    """Its tensors are whole, dense and on the CPU, under the names that the model gives them."""

    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)  # only of the parameters that moved
    states: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # of each parameter that an optimizer holds
    unmoved: tuple[str, ...] = ()  # models none of whose trainable parameters changed
    buffers: dict[str, Tensor] = field(default_factory=dict)  # only if they are to be compared
    changed_buffers: frozenset[str] = frozenset()
    broadcast_buffers: frozenset[str] = frozenset()  # DDP replaced this rank's with rank 0's in mid-step
    non_finite_buffers: tuple[str, ...] = ()
    notes: dict[tuple[str, int], Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingRecord:
    raised: Raised | None = None
    steps: tuple[Step, ...] = ()  # none if it raised
    warnings: tuple[str, ...] = ()
    # The step in which it ended. None if it never used `run.steps`, in which case all that it did is one step.
    last_step: int | None = None


def matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if name in patterns or any(fnmatchcase(name, each) for each in patterns)]
