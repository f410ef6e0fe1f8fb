"""Which write moved a saved tensor's version counter."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from torch import Tensor

from repros.explainer.detectors.overwritten.entry import Entry
from repros.explainer.detectors.overwritten.history import WriteRecord
from repros.watch.api import share_a_counter, version_of


class VersionLog:
    """A log for one storage. Asking every save after every write would take quadratic time."""

    def __init__(self) -> None:
        self._log: list[tuple[WriteRecord, Tensor, float]] = []

    def add(self, write: WriteRecord, alias: Tensor, is_over: bool) -> None:
        """`alias` shares the counter that the write moves, and has no history."""
        self._log.append((write, alias, version_of(alias) if is_over else math.inf))

    def bumps(self, entry: Entry) -> Iterator[WriteRecord]:
        """The logged writes that moved its counter, even if that was then put back."""
        for at in range(bisect_left(self._log, entry.order, key=lambda each: each[0].order), len(self._log)):
            write, alias, version = self._log[at]
            if entry.kept is not None and version > entry.version and share_a_counter(entry.kept, alias):
                yield write

    def blame(self, entry: Entry) -> WriteRecord | None:
        if entry.bumped_by is None and entry.is_stale:
            entry.bumped_by = next(self.bumps(entry), None)
        return entry.bumped_by

    def settle(self, entries: Iterable[Entry]) -> None:
        """Resolve each entry's write, then clear the log."""
        for entry in entries:
            self.blame(entry)
        self._log.clear()
