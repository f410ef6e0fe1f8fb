"""Find where a sequence changes from old to new, when some of its items cannot be tested."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

OLD, NEW, UNTESTABLE = "old", "new", "untestable"


@dataclass(frozen=True)
class Boundary:
    """The change lies after `last_old` and no later than `first_new`. All between them is untestable."""

    last_old: int
    first_new: int

    @property
    def hidden(self) -> range:
        return range(self.last_old + 1, self.first_new)


def steps_left(candidates: int) -> int:
    """The most probes needed among this many untested items, if all can be tested."""
    return candidates.bit_length()


def _window(verdicts: Mapping[int, str]) -> Boundary:
    return Boundary(
        max(index for index, verdict in verdicts.items() if verdict == OLD),
        min(index for index, verdict in verdicts.items() if verdict == NEW),
    )


def next_probe(count: int, verdicts: Mapping[int, str]) -> tuple[int, int] | None:
    """The item to test after `verdicts`, and the steps then left. An untestable end gives way to its neighbour."""
    for ends_left, inwards, wanted in ((2, range(count), OLD), (1, reversed(range(count)), NEW)):
        end = next((index for index in inwards if verdicts.get(index) != UNTESTABLE), None)
        if end is not None and end not in verdicts:
            return end, ends_left + steps_left(max(0, count - len(verdicts) - ends_left))
        if end is None or verdicts[end] != wanted:
            return None
    untested = [index for index in _window(verdicts).hidden if index not in verdicts]
    return (untested[len(untested) // 2], steps_left(len(untested))) if untested else None


def search(count: int, probe: Callable[[int, int], str]) -> Boundary | None:
    """Search `range(count)`, calling `probe(index, steps_left)` at most once per item, the ends first.

    None means that no old item and new item were both seen.
    """
    verdicts: dict[int, str] = {}
    while step := next_probe(count, verdicts):
        verdicts[step[0]] = probe(*step)
    return _window(verdicts) if {OLD, NEW} <= set(verdicts.values()) else None
