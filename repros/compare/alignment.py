"""Pair the processes, weights and results of two runs."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from repros.base.errors import NoAnswer
from repros.base.rounding import FLOOR, TOLERANCE, is_within
from repros.base.text import count, listed
from repros.compare import sketches
from repros.compare.recording import SETUP, Entry, Process, Slot, key_of
from repros.compare.sketches import EPSILON


class Unaligned(NoAnswer):
    def __init__(self, why: str) -> None:
        super().__init__(f"The two runs cannot be aligned: {why}")


@dataclass(frozen=True, eq=False)
class Pair:
    """One result, as the first run has it and as the second does."""

    first: Entry
    second: Entry
    runs: Twins
    floor: float  # the least norm to measure its error against

    @property
    def step(self) -> int:
        """Of the whole job."""
        return self.runs.earlier + max(self.first.step, 0)

    @property
    def is_same(self) -> bool:
        return sketches.is_same(self.first.sketch, self.second.sketch)

    @property
    def _compared(self) -> tuple[sketches.Sketch, sketches.Sketch]:
        """Weights are judged by how they have changed."""
        first, second = self.first, self.second
        return (first.change, second.change) if first.change and second.change else (first.sketch, second.sketch)

    @property
    def error(self) -> float:
        return 0.0 if self.is_same else sketches.error(*self._compared)

    def is_within(self, tolerance: float, with_floor: bool = False) -> bool:
        one, other = self._compared
        gap = sketches.gap(one, other)
        if self.first.change:  # a small update is mostly the rounding of the weight that it is added to
            last_place = max(EPSILON.get(each.dtype, 0) for each in (one, other)) * self.first.sketch.size
            gap -= last_place * (0.75 + 2 / math.sqrt(one.elements))
        return self.is_same or is_within(gap, max(one.size, other.size), tolerance, self.floor * with_floor)

    @property
    def tolerance(self) -> float:
        """Half precision anywhere in a run may have left its mark on all but the update."""
        own = self.first.sketch.precision, self.second.sketch.precision
        return sketches.tolerance(*own, self.runs.precision if any(own) and self.first.kind != "weights" else None)

    @property
    def is_rounding(self) -> bool:
        """Beyond doubt."""
        return self.is_within(self.tolerance, with_floor=self.runs.is_half)

    @property
    def slot(self) -> Slot | None:
        return None if self.first.slot is None else self.runs.first.slots[self.first.slot]


def _trained_alone(process: Process, paired: Iterable[int], steps: int) -> list[Slot]:
    alone = {each.slot for each in process.entries if each.kind == "gradient"}.difference(paired)
    return [slot for number, slot in enumerate(process.slots) if number in alone and slot.step < steps]


def _paired_slots(first: Process, second: Process) -> dict[int, int]:
    """The first's for each of the second's: by name, or else by shape, and among equals in their order."""
    ways: list[Callable[[Slot], object]] = [
        lambda slot: (slot.model, slot.name, slot.shape),
        lambda slot: (slot.name, slot.shape),
        lambda slot: (slot.is_parameter or slot.name.rpartition(".")[2], slot.shape),
    ]
    paired: dict[int, int] = {}
    for way in ways:
        free, taken = defaultdict[object, deque[int]](deque), set(paired.values())
        for number, slot in enumerate(first.slots):
            free[way(slot)].extend(() if number in taken else (number,))
        for number, slot in enumerate(second.slots):
            if number not in paired and (candidates := free[way(slot)]):
                paired[number] = candidates.popleft()
    return paired


@dataclass(frozen=True, eq=False)
class Twins:
    """A process of the first run, and the one that has its place in the second."""

    first: Process
    second: Process
    earlier: int  # the steps of the Pythons that the job ran before these

    @cached_property
    def slots(self) -> dict[int, int]:
        return _paired_slots(self.first, self.second)

    @cached_property
    def precision(self) -> str:
        """The coarsest that either has used."""
        used = {each.sketch.precision for process in (self.first, self.second) for each in process.entries}
        return max(filter(None, used), key=TOLERANCE.__getitem__, default="float32")

    @property
    def is_half(self) -> bool:
        return self.precision != "float32"

    @property
    def count(self) -> int:
        return min(self.first.count, self.second.count)

    def unpaired(self) -> tuple[list[Slot], list[Slot]]:
        """The parameters that only the first trains, and only the second."""
        first = _trained_alone(self.first, self.slots.values(), self.count)
        return first, _trained_alone(self.second, self.slots, self.count)

    def is_whole(self, step: int) -> bool:
        return self.first.steps[step].is_whole

    def _has_both(self, number: int) -> bool:
        first, second = self.first.steps.get(number), self.second.steps.get(number)
        return bool(first and second and first.has_backward == second.has_backward)

    def pairs(self, step: int) -> list[Pair]:
        """A result that comes more often on one side, as the loss does with micro-batches, has no partner."""
        if not self._has_both(step):
            return []
        ours, theirs = self.first.steps[step].results(), self.second.steps[step].results()
        found: list[tuple[Entry, Entry]] = []
        for entries in theirs.values():
            kind, name, slot = entries[0].kind, entries[0].name, entries[0].slot
            partners = ours.get(
                key_of(kind, name, slot if slot is None else self.slots.get(slot, -1), entries[0].sketch)
            )
            # With other ranks, one rank sees other data.
            is_shared = self.first.ranks == self.second.ranks or kind == "gradient" or name == "parameter"
            if partners and len(partners) == len(entries) and is_shared:
                found += zip(partners, entries, strict=True)
        floor = FLOOR * math.hypot(*(each.sketch.size for each, _ in found if each.kind == "gradient"))
        found.sort(key=lambda pair: pair[0].number)
        return [Pair(one, other, self, floor * (one.kind == "gradient")) for one, other in found]


class Alignment:
    def __init__(self, first: Sequence[Process], second: Sequence[Process]) -> None:
        self.twins: list[Twins] = []
        self.steps = 0
        turns = [sorted({each.turn for each in run}) for run in (first, second)]
        for own_turn, other_turn in zip(*turns, strict=False):
            others = {each.rank: each for each in second if each.turn == other_turn}
            own = [each for each in first if each.turn == own_turn and each.rank in others]
            self.twins += (new := [Twins(each, others[each.rank], self.steps) for each in own])
            self.steps += max((each.count for each in new), default=0)

    def by_step(self) -> Iterator[list[Pair]]:
        """Each step's pairs, of all ranks. After the last step there may be one more, with only an evaluation."""
        for earlier in dict.fromkeys(each.earlier for each in self.twins):
            together = [each for each in self.twins if each.earlier == earlier]
            for step in range(SETUP, max(each.count for each in together) + 1):
                yield [pair for each in together for pair in each.pairs(step)]

    def first(self, holds: Callable[[Pair], bool]) -> Pair | None:
        return next((pair for pairs in self.by_step() for pair in pairs if holds(pair)), None)

    def check(self, labels: Sequence[str]) -> None:
        """Whether they train the same things."""
        for twins in self.twins:
            for label, slots in zip(labels, twins.unpaired(), strict=True):
                if slots:
                    names = listed(
                        [f"{each.name} {list(each.shape)}" if each.model else each.name for each in slots], 3
                    )
                    raise Unaligned(f"only {label} trains {names}. Compare two runs of one model.")
        if not self.first(lambda pair: pair.first.kind != "weights" or pair.first.change is not None):
            raise Unaligned("they have no output, loss, gradient or update in common. Compare two runs of one model.")


def steps_of(run: Sequence[Process]) -> int:
    return Alignment(run, run).steps


def check_lengths(runs: Sequence[Sequence[Process]], labels: Sequence[str]) -> None:
    if (first := steps_of(runs[0])) != (second := steps_of(runs[1])):
        raise Unaligned(
            f"{labels[0]} took {count(first, 'step')}, and {labels[1]} {second}. "
            f"They agree until then: to compare only those, give --steps {min(first, second)}."
        )
