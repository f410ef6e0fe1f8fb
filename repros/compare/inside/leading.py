"""In a closer look: keep the leader's tensors, and put them in the place of the follower's."""

from __future__ import annotations

import ctypes
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from repros.base.rounding import is_within
from repros.compare import sketches
from repros.compare.recording import RESULTS, STEPS, TENSORS, Entry, Key, Look, Step, key_of, steps_in
from repros.compare.sketches import Sketch
from repros.watch.api import overwrite, unobserved

_CANDIDATES = 64  # of the leader's calls with that name and shape, from the last that was taken


def _bytes_of(dense: Tensor) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * (dense.numel() * dense.element_size())).from_address(dense.data_ptr())


class Leader:
    def __init__(self, path: Path, room: int) -> None:
        self._file, self._room = path.with_suffix(TENSORS).open("wb", buffering=0), room
        self._kept: dict[Sketch, int] = {}  # frozen weights are kept once

    def meet(self, entry: Entry, tensor: Tensor, step: Step) -> None:
        if entry.sketch not in self._kept:
            if (start := self._file.tell()) + tensor.numel() * tensor.element_size() > self._room:
                step.is_whole, self._room = False, 0
                return
            with unobserved():
                dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
            rest = memoryview(_bytes_of(dense)).cast("B")
            while rest:
                rest = rest[self._file.write(rest) :]
            self._kept[entry.sketch] = start
        entry.kept_at = self._kept[entry.sketch]


class Follower:
    def __init__(self, leader: Path, look: Look, nudge: float) -> None:
        self._slots, self._nudge = look.slots, nudge
        self._file = leader.with_suffix(TENSORS).open("rb")
        self._steps: Iterator[Step] = steps_in(leader.with_suffix(STEPS))
        self._step: int | None = None

    def _turn_to(self, number: int) -> None:
        theirs = next((each for each in self._steps if each.number == number), Step(number))
        self._step, self._results, self._met = number, theirs.results(), Counter[Key]()
        self._calls: dict[Key, list[Entry]] = defaultdict(list)
        for entry in theirs.entries:
            if entry.kept_at is not None and entry.kind not in RESULTS:
                self._calls[entry.name, entry.sketch.shape].append(entry)

    def _load(self, theirs: Entry, like: Tensor) -> Tensor:
        dense = torch.empty(like.shape, dtype=getattr(torch, theirs.sketch.dtype), device="cpu")
        self._file.seek(theirs.kept_at or 0)
        self._file.readinto(_bytes_of(dense))
        return dense.to(like.device, like.dtype)

    def meet(self, entry: Entry, tensor: Tensor, step: Step) -> None:
        if step.number != self._step:
            self._turn_to(step.number)
        with unobserved():
            if entry.kind in RESULTS:
                self._take_result(entry, tensor)
            elif not self._nudge and entry.sketch.precision:
                self._take_if_close(entry, tensor)

    def _take_result(self, entry: Entry, tensor: Tensor) -> None:
        """Whatever the difference, which is judged later. The entry stays as it was."""
        slot = entry.slot if self._slots is None or entry.slot is None else self._slots.get(entry.slot, -1)
        key = key_of(entry.kind, entry.name, slot, entry.sketch)
        turn, self._met[key] = self._met[key], self._met[key] + 1
        for theirs in self._results.get(key, [])[turn : turn + 1]:
            can_take = theirs.kept_at is not None and theirs.sketch.shape == entry.sketch.shape
            if can_take and not sketches.is_same(theirs.sketch, entry.sketch):
                overwrite(tensor, self._load(theirs, tensor))
        # A single number or a vector may lie on a bound by design, as a gate does.
        is_matrix = entry.name == "parameter" and tensor.dim() > 1
        if self._nudge and tensor.is_floating_point() and (is_matrix or entry.kind == "gradient"):
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(entry.number), device="cpu")
            overwrite(tensor, tensor * (1 + self._nudge * noise.to(tensor.device)))

    def _take_if_close(self, entry: Entry, tensor: Tensor) -> None:
        key = entry.name, entry.sketch.shape
        calls, last = self._calls.get(key, []), self._met[key]
        near = range(max(0, last - _CANDIDATES), min(len(calls), last + _CANDIDATES))
        at = min(near, key=lambda each: sketches.gap(calls[each].sketch, entry.sketch), default=None)
        if at is None or not sketches.agree(calls[at].sketch, entry.sketch):
            return
        theirs, self._met[key] = calls[at], at
        if sketches.is_same(theirs.sketch, entry.sketch):
            return
        # Only the elements that differ count, or a few wrong ones among many would pass for rounding.
        values, limit = self._load(theirs, tensor), sketches.tolerance(theirs.sketch.precision, entry.sketch.precision)
        differs = values != tensor
        gap, size = (float(each[differs].abs().double().norm()) for each in (values - tensor, values))
        if is_within(gap, size, limit):
            overwrite(tensor, values)
            entry.rounding = sketches.error(theirs.sketch, entry.sketch)
            entry.sketch = dataclasses.replace(
                theirs.sketch, dtype=entry.sketch.dtype, precision=entry.sketch.precision
            )
