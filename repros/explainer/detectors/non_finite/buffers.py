"""A NaN in a buffer stays there though its batch is left out. In running statistics it shows only in eval mode."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from repros.explainer.detectors.non_finite.origins import Origin, Origins
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Ref,
    Watch,
    buffers_by_key,
    events,
    held_by,
    key_of,
    module_mark,
    path_of,
    reference_to,
    unobserved,
    values,
)

_EVERY = 8  # steps, of those that are not watched closely
_Buffer = tuple[Ref[nn.Module], str]


class Buffers:
    """`tell` is given the reporter, the origin, the harm, and whether that is a warning."""

    def __init__(
        self, watch: Watch, origins: Origins, tell: Callable[[Reporter, Origin | None, str, bool], object]
    ) -> None:
        self._watch, self._origins, self._tell = watch, origins, tell
        self._by_key: dict[int, _Buffer] = {}
        self._written: set[_Buffer] = set()
        self._was_whole: set[_Buffer] = set()  # any other may hold NaN to stand for "no value yet"
        self._statistics: set[int] = set()  # the keys of what batch norm has written
        self._searched, self._steps, self._is_told = -1, 0, False
        self._reporter: Reporter | None = None
        watch.on(events.Write, self._write)
        watch.on(events.Registration, self._registration)
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.StepEnd, self._step_end)

    def _write(self, write: events.Write) -> None:
        if write.operator.is_batch_norm:
            self._statistics.update(map(key_of, write.targets))
        elif self._by_key and (buffer := self._by_key.get(key_of(write.targets[0]) if write.targets else 0)):
            self._written.add(buffer)

    def _registration(self, event: events.Registration) -> None:
        if type(event.value) is Tensor and held_by(event.module, event.name) is not None:
            self._written.add((reference_to(event.module), event.name))

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None and (self._statistics or self._written):
            self._reporter = Reporter(self._watch)

    def _step_end(self, _: events.StepEnd) -> None:
        self._steps += 1
        if self._watch.is_close() or not self._steps % _EVERY:
            self.ask()

    def ask(self) -> None:
        if self._is_told or not self._watch.can_use_tensors():
            return
        since, self._searched = self._searched, module_mark()
        self._by_key |= {key: (reference_to(each), name) for key, (each, name) in buffers_by_key(since).items()}
        statistics = {self._by_key[key] for key in self._statistics if key in self._by_key}
        held = {each: _values_of(each) for each in statistics | self._written}
        self._statistics, self._written = set(), set()
        if tensors := {each: tensor for each, tensor in held.items() if tensor is not None}:
            with unobserved():
                highs = [each.amax() for each in tensors.values()]
            reporter = self._reporter or Reporter(self._watch)
            self._watch.read_later(highs, partial(self._read, reporter, list(tensors), statistics))

    def _read(self, reporter: Reporter, buffers: list[_Buffer], statistics: set[_Buffer], highs: list[float]) -> None:
        for buffer, high in zip(buffers, highs, strict=True):
            is_statistic, module, tensor = buffer in statistics, buffer[0](), _values_of(buffer)
            if not math.isnan(high):
                self._was_whole.add(buffer)
            elif (is_statistic or buffer in self._was_whole) and module is not None and tensor is not None:
                self._is_told, name = True, f"{path_of(module)}.{buffer[1]}"
                harm = f"It stays in the buffer {name}" + (", so eval mode gives NaN." if is_statistic else ".")
                self._tell(reporter, self._origins.trace(self._origins.records_of([tensor])), harm, not is_statistic)
                return


def _values_of(buffer: _Buffer) -> Tensor | None:
    tensor = None if (module := buffer[0]()) is None else held_by(module, buffer[1])
    return (
        tensor if type(tensor) is Tensor and values.has_numbers(tensor) and tensor.untyped_storage().nbytes() else None
    )
