"""A buffer that a checkpoint's forward changes, and its recomputation changes again."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from repros.explainer.detectors.recompute_differs import wording
from repros.explainer.detectors.recompute_differs.transcript import Samples, apart, samples_of
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, Watch, buffers_by_key, events, held_by, key_of, path_of

_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Buffer:
    """As a key it goes by its module's id, since a module may have its own `__eq__`."""

    module: nn.Module = field(compare=False)
    module_id: int
    name: str

    def samples(self) -> Samples:
        return [] if (tensor := held_by(self.module, self.name)) is None else samples_of([tensor])


@dataclass
class _Run:
    is_recomputing: bool = False
    changes: dict[Buffer, list[Samples]] = field(default_factory=dict)  # in the forward: before, and after


def _is_allowed_for(module: Any, name: str) -> bool:
    """A plain average is the same if each batch counts twice. A momentum such as 1 - sqrt(0.9) is meant for that."""
    if name == "num_batches_tracked":
        return True
    momentum = getattr(module, "momentum", "")
    if not isinstance(momentum, float):
        return momentum is None
    doubled = 1 - (1 - momentum) ** 2
    return not _is_round(momentum, 6) and _is_round(doubled, 4)


def _is_round(number: float, digits: int) -> bool:
    return math.isclose(number, round(number, digits), rel_tol=0, abs_tol=1e-9)


class Buffers:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._by_key: dict[int, tuple[nn.Module, str]] | None = None  # for this step
        self._again: dict[Buffer, tuple[list[Samples], Site | None, Site | None]] = {}
        on = watch.on
        on(events.CheckpointStart, self._checkpoint_start)
        on(events.CheckpointEnd, self._checkpoint_end)
        on(events.Registration, self._registration)
        on(events.BackwardEnd, self._backward_end)

    def _checkpoint_start(self, start: events.CheckpointStart) -> None:
        if run := start.checkpoint.attached.get(self):
            run.is_recomputing = True
        elif not start.recomputing and self._watch.is_close():
            start.checkpoint.attached[self] = _Run()

    def _checkpoint_end(self, end: events.CheckpointEnd) -> None:
        if not end.recomputing and (run := end.checkpoint.attached.get(self)):
            for buffer, samples in run.changes.items():
                samples.append(buffer.samples())

    def writing(self, write: events.Write) -> None:
        if self._watch.checkpoints and self in self._watch.checkpoints[-1].attached:
            if self._by_key is None:
                self._by_key = buffers_by_key()
            for target in write.targets:
                owner = self._by_key.get(key_of(target))
                if owner and (held := held_by(*owner)) is not None and key_of(held) == key_of(target):
                    self._changing(*owner)

    def _registration(self, event: events.Registration) -> None:
        is_tensor = not isinstance(event.value, nn.Module | nn.Parameter)
        if is_tensor and self._watch.checkpoints and self in self._watch.checkpoints[-1].attached:
            self._changing(event.module, event.name)

    def _changing(self, module: nn.Module, name: str) -> None:
        checkpoint, buffer = self._watch.checkpoints[-1], Buffer(module, id(module), name)
        run = checkpoint.attached[self]
        if _is_allowed_for(module, name) or not self._watch.can_use_tensors():
            return
        if not run.is_recomputing:
            if buffer not in run.changes:
                run.changes[buffer] = [buffer.samples()]
        elif len(run.changes.get(buffer, ())) == 2 and buffer not in self._again:
            self._again[buffer] = [*run.changes[buffer], buffer.samples()], self._watch.here(), checkpoint.site

    def _backward_end(self, end: events.BackwardEnd) -> None:
        """Only now, because the job may put the values back after the recomputation."""
        if end.start.inside is not None:
            return
        again, self._again, self._by_key = self._again, {}, None
        for buffer, ((before, after, before_again), site, checkpoint) in again.items():
            flags = apart(before, after, _TOLERANCE) + apart(before_again, buffer.samples(), _TOLERANCE)
            self._watch.read_later(flags, partial(_judge, Reporter(self._watch), buffer, site, checkpoint))


def _judge(reporter: Reporter, buffer: Buffer, site: Site | None, checkpoint: Site | None, flags: list[float]) -> None:
    is_twice = len(flags) == 2 and all(flags)
    if is_twice and reporter.is_new(Buffers, checkpoint) and not reporter.has_blamed(site):
        reporter.report(wording.of_buffer(f"{path_of(buffer.module)}.{buffer.name}", site, checkpoint))
