"""Run a training function and keep what a verdict needs from it."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from repros.harness.case import Training
from repros.harness.run import Run
from repros.harness.setups import Setup

_OURS = tuple(str(Path(__file__).parents[1] / room) for room in ("catalog", "harness", "judging", "worker"))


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
class Evidence:
    """What one process saw. Its tensors are on the CPU."""

    raised: Raised | None = None
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    unmoved: tuple[str, ...] = ()  # models none of whose trainable parameters changed
    notes: dict[tuple[str, int], Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


class _RecordedRun(Run):
    """Also remembers the initial weights, and can widen everything to float64."""

    def __init__(self, setup: Setup, device: torch.device, shards: Sequence[int]) -> None:
        super().__init__(setup, device, shards)
        self.initial: list[list[tuple[Tensor, Tensor]]] = []
        if setup.scaler and not self.scaler.is_enabled():
            raise RuntimeError(f"GradScaler turned itself off on {device}, so this setup would prove nothing")

    def prepare(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        prepared = super().prepare(model.double() if self.dtype == torch.float64 else model, **ddp_options)
        self.initial.append([(p, p.detach().clone()) for p in model.parameters() if p.requires_grad])
        return prepared

    def batches(self, *shape: int) -> Iterator[Tensor]:
        for batch in super().batches(*shape):
            yield batch.double() if self.dtype == torch.float64 else batch


def _portable(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value


def gather(train: Training, setup: Setup, device: torch.device, shards: Sequence[int]) -> Evidence:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run = _RecordedRun(setup, device, shards)
            train(run)
        except (Exception, SystemExit) as error:
            return Evidence(Raised.of(error))
    trained = run.models[0] if len(run.models) == 1 else run.models
    return Evidence(
        gradients={name: _portable(p.grad) for name, p in trained.named_parameters() if p.requires_grad},
        unmoved=tuple(
            type(model).__name__
            for model, pairs in zip(run.models, run.initial, strict=True)
            if pairs and all(torch.equal(now, before) for now, before in pairs)
        ),
        notes={key: _portable(value) for key, value in run.notes.items()},
        warnings=tuple(str(warning.message) for warning in caught),
    )


def gather_alone(train: Training, setup: Setup, device: torch.device) -> Evidence:
    """Every rank's data in this one process, at the same precision, with no DDP and no checkpoint."""
    return gather(train, replace(setup, ranks=0, checkpoint="none"), device, range(max(1, setup.ranks)))
