"""The saves of one storage that has been written to. Each write costs the same, however many there are."""

from __future__ import annotations

import weakref
from collections import deque

from torch import Tensor

from repros.explainer.detectors.overwritten.entry import Entry
from repros.explainer.detectors.overwritten.history import MOST_SNAPSHOTS, WriteHistory, WriteRecord
from repros.explainer.detectors.overwritten.overlaps import Overlaps
from repros.explainer.detectors.overwritten.versions import VersionLog
from repros.watch.api import WeakValues, share_a_counter

_MOST_OPEN = 16  # histories that each further line's write takes a snapshot of
_COPIES, _SMALL = 4, 32 << 20  # copies may take this many times the storage's size, or this many bytes


class Storage:
    def __init__(self) -> None:
        self.versions = VersionLog()
        self.last_by_line: dict[object, WriteRecord] = {}
        self.has_kept = False
        self._by_source: dict[int, list[weakref.ref[Entry]]] = {}
        self._untouched = Overlaps()
        self._by_place: WeakValues[object, WriteHistory] = WeakValues()
        self._open: list[weakref.ref[WriteHistory]] = []
        self._copies: deque[tuple[weakref.ref[WriteHistory], int]] = deque()
        self._copied_bytes, self._until_tidy = 0, 64

    def entries(self) -> list[Entry]:
        return [entry for group in self._by_source.values() for each in group if (entry := each())]

    def adopt(self, entry: Entry) -> None:
        entry.storage, span = self, entry.where()
        self.has_kept |= entry.kept is not None
        self._by_source.setdefault(entry.source, []).append(weakref.ref(entry))
        if entry.history is not None:  # it has moved here
            if not entry.history.is_open:
                entry.history.is_open = True
                self._open.append(weakref.ref(entry.history))
        elif span is not None and not entry.unread:
            entry.history = self._by_place.get(span.place)
            if entry.history is None:
                entry.history = self._by_place[span.place] = WriteHistory(span, self.last_by_line)
                self._untouched.add(entry.history)
            entry.history.saves.add(entry)
        self._tidy()

    def give_up(self, source: int) -> list[Entry]:
        """The entries of one tensor object, which is moving to other memory."""
        leaving = [entry for each in self._by_source.pop(source, ()) if (entry := each())]
        for entry in leaving:
            self.versions.blame(entry)
        return leaving

    def release(self) -> None:
        for entry in self.entries():
            entry.released, entry.history = True, None

    def _still_open(self) -> list[WriteHistory]:
        return [history for each in self._open if (history := each()) and history.is_open]

    def take_snapshot(self, write: WriteRecord | None, order: int, bumped: Tensor | None = None) -> list[WriteHistory]:
        """Just ahead of a write, which is known to move `bumped`'s counter. Returns the histories that got one."""
        span, copy = (write.span, not write.is_opaque) if write else (None, False)
        copied = [
            each for each in self._still_open() if each.is_due(write) and (not span or each.span.may_overlap(span))
        ]
        for history in self._untouched.take(span):
            self._by_place.pop(history.span.place)
            if bumped is not None and all(
                s.kept is not None and share_a_counter(s.kept, bumped) for s in history.saves
            ):
                continue  # or a loss that is kept with its graph would cost a copy of the model in every step
            self._open.append(weakref.ref(history))
            history.is_open = True
            copied.append(history)
        for history in copied:
            history.take_snapshot(write, order, copy)
            if history.snapshots and history.snapshots[-1].copy is not None:
                self._count_copy(history)
        return copied

    def after_write(self, order: int, is_exposed: bool) -> None:
        histories, self._open = self._still_open(), []
        for at, history in enumerate(histories):
            if is_exposed and history.is_due(None):  # whatever changes from here on may not be this write's doing
                history.take_snapshot(None, order, copy=False)
            if at < len(histories) - _MOST_OPEN or len(history.snapshots) >= MOST_SNAPSHOTS:
                history.close(order)
            else:
                self._open.append(weakref.ref(history))
        self._tidy()

    def _count_copy(self, history: WriteHistory) -> None:
        self._copies.append((weakref.ref(history), history.span.nbytes))
        self._copied_bytes += history.span.nbytes
        while self._copied_bytes > max(_SMALL, _COPIES * history.span.storage_bytes):
            reference, size = self._copies.popleft()
            self._copied_bytes -= size
            if oldest := reference():
                oldest.drop_copies()

    def _tidy(self) -> None:
        """One save that lives on must not keep the record of all that came and went. The cost is amortised."""
        self._until_tidy -= 1
        if self._until_tidy > 0:
            return
        entries, self._by_source = self.entries(), {}
        for entry in entries:
            self._by_source.setdefault(entry.source, []).append(weakref.ref(entry))
        self._copies = deque(each for each in self._copies if each[0]())
        self._copied_bytes = sum(size for _, size in self._copies)
        self.versions.settle(entries)
        self._untouched.forget_the_dead()
        self._until_tidy = 64 + 2 * len(entries)
