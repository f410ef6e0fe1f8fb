"""From a result that differs, walk back to where the inputs agree and what is made of them does not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from repros.compare import sketches
from repros.compare.alignment import Pair
from repros.compare.recording import Entry, Process


@dataclass(frozen=True)
class Origin:
    """On each side, the entry that is the first to differ. A side has none if it only lacks what the other did."""

    first: Entry | None
    second: Entry | None
    way: Sequence[Entry] = ()  # from the result back to them

    @property
    def entries(self) -> list[Entry]:
        return [each for each in (self.first, self.second) if each]

    @property
    def error(self) -> float | None:
        """If both sides made it in the same way."""
        first, second = self.first, self.second
        if first and second and first.name == second.name and first.kind != "update":
            is_alike = first.kind == "call" or first.sketch.elements == second.sketch.elements
            return sketches.error(first.sketch, second.sketch) if is_alike else None
        return None


class _Run:
    """One side's entries, with the question whether the other side has made the same values, in whatever way."""

    def __init__(self, own: Process, other: Process, step: int) -> None:
        self._entries, self._others = own.entries, defaultdict[int, list[Entry]](list)
        for each in other.entries:
            if each.step <= step:
                self._others[each.sketch.elements].append(each)

    def inputs(self, entry: Entry) -> list[Entry]:
        return [self._entries[each] for each in entry.inputs]

    def is_shared(self, entry: Entry) -> bool:
        return any(sketches.agree(entry.sketch, each.sketch) for each in reversed(self._others[entry.sketch.elements]))

    def roots(self, start: Entry) -> list[Entry]:
        """The first entries on the way to `start` that only this side has, oldest first."""
        pending, is_shared, found = [start], {start: False}, []
        while pending:
            inputs = self.inputs(entry := pending.pop())
            new = {each: self.is_shared(each) for each in inputs if each not in is_shared}
            is_shared |= new
            pending += [each for each in new if not new[each]]
            found += [entry] if all(is_shared[each] for each in inputs) else []
        return sorted(found, key=lambda each: each.number)


def _differing_inputs(ours: Sequence[Entry], theirs: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """The oldest first. In `a + b` and `b + a` they all agree."""

    def is_among(entry: Entry, others: Sequence[Entry]) -> bool:
        return any(sketches.agree(entry.sketch, each.sketch) for each in others)

    pairs = [(one, other) for one, other in zip(ours, theirs, strict=True) if not is_among(one, [other])]
    pairs = [(one, other) for one, other in pairs if not (is_among(one, theirs) and is_among(other, ours))]
    return sorted(pairs, key=lambda pair: pair[0].number)


def _best(ours: Sequence[Entry], theirs: Sequence[Entry]) -> tuple[Entry, Entry]:
    """A constant that one side builds in its own way is seldom the cause, and the same call on both sides often is."""

    def rank(pair: tuple[Entry, Entry]) -> tuple[bool, int]:
        one, other = pair
        is_alike = (one.name, one.sketch.elements) == (other.name, other.sketch.elements)
        return not is_alike, 0 if is_alike else (not one.has_weights) + (not other.has_weights)

    return min(((one, other) for one in ours[:64] for other in theirs[:64]), key=rank)


def origin_of(pair: Pair) -> Origin:
    """Side by side for as long as both did the same, and then each for itself."""
    twins, step = pair.runs, pair.first.step
    ours, theirs = _Run(twins.first, twins.second, step), _Run(twins.second, twins.first, step)
    one, other, way = pair.first, pair.second, list[Entry]()
    while True:
        way += one, other
        own, others = ours.inputs(one), theirs.inputs(other)
        if one.name == other.name and len(own) == len(others):
            if differing := _differing_inputs(own, others):
                one, other = differing[0]
                continue
            return Origin(one, other, way)
        roots = _best(ours.roots(one), theirs.roots(other))
        if roots == (one, other):
            break
        one, other = roots
    # One that is older than this step, or is the other's input, is what a side was left with for doing nothing.
    kept = [
        entry if entry.step >= partner.step and not _is_passed_on(entry, run.inputs(partner)) else None
        for entry, partner, run in ((one, other, theirs), (other, one, ours))
    ]
    first, second = kept if any(kept) and pair.first.kind != "loss" else (one, other)
    return Origin(first, second, way)


def _is_passed_on(entry: Entry, others_inputs: Sequence[Entry]) -> bool:
    return any(sketches.agree(entry.sketch, each.sketch) for each in others_inputs)
