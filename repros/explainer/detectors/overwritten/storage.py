"""The saves of one storage that has been written to. Each write costs the same, however many there are."""

from __future__ import annotations

import weakref
from collections import deque

from torch import Tensor

from repros.explainer.detectors.overwritten.bumps import Bumps
from repros.explainer.detectors.overwritten.entry import Entry
from repros.explainer.detectors.overwritten.overlaps import Overlaps
from repros.explainer.detectors.overwritten.trail import MOST_MARKS, Trail, Written
from repros.watch.memory import share_a_counter

_MOST_OPEN = 16  # trails that each further line's write marks
_COPIES, _SMALL = 4, 32 << 20  # copies may take this many times the storage's size, or this many bytes


class Storage:
    def __init__(self) -> None:
        self.bumps = Bumps()
        self.last_by_line: dict[object, Written] = {}
        self.has_kept = False
        self._by_source: dict[int, list[weakref.ref[Entry]]] = {}
        self._untouched = Overlaps()
        self._by_place: weakref.WeakValueDictionary[object, Trail] = weakref.WeakValueDictionary()
        self._open: list[weakref.ref[Trail]] = []
        self._copies: deque[tuple[weakref.ref[Trail], int]] = deque()
        self._copied_bytes, self._until_tidy = 0, 64

    def entries(self) -> list[Entry]:
        return [entry for group in self._by_source.values() for each in group if (entry := each())]

    def adopt(self, entry: Entry) -> None:
        entry.storage, span = self, entry.where()
        self.has_kept |= entry.kept is not None
        self._by_source.setdefault(entry.source, []).append(weakref.ref(entry))
        if entry.trail is not None:  # it has moved here
            if not entry.trail.is_open:
                entry.trail.is_open = True
                self._open.append(weakref.ref(entry.trail))
        elif span is not None and not entry.unread:
            entry.trail = self._by_place.get(span.place)
            if entry.trail is None:
                entry.trail = self._by_place[span.place] = Trail(span, self.last_by_line)
                self._untouched.add(entry.trail)
            entry.trail.saves.add(entry)
        self._tidy()

    def give_up(self, source: int) -> list[Entry]:
        """The entries of one tensor object, which is moving to other memory."""
        leaving = [entry for each in self._by_source.pop(source, ()) if (entry := each())]
        for entry in leaving:
            self.bumps.blame(entry)
        return leaving

    def release(self) -> None:
        for entry in self.entries():
            entry.released, entry.trail = True, None

    def _still_open(self) -> list[Trail]:
        return [trail for each in self._open if (trail := each()) and trail.is_open]

    def mark(self, write: Written | None, order: int, bumped: Tensor | None = None) -> list[Trail]:
        """Just ahead of a write, which is known to move `bumped`'s counter. Returns the trails that got a mark."""
        span, copy = (write.span, not write.is_opaque) if write else (None, False)
        marked = [
            each for each in self._still_open() if each.is_due(write) and (not span or each.span.may_overlap(span))
        ]
        for trail in self._untouched.take(span):
            self._by_place.pop(trail.span.place, None)
            if bumped is not None and all(s.kept is not None and share_a_counter(s.kept, bumped) for s in trail.saves):
                continue  # or a loss that is kept with its graph would cost a copy of the model in every step
            self._open.append(weakref.ref(trail))
            trail.is_open = True
            marked.append(trail)
        for trail in marked:
            trail.mark(write, order, copy)
            if trail.marks and trail.marks[-1].copy is not None:
                self._count_copy(trail)
        return marked

    def after_write(self, order: int, is_exposed: bool) -> None:
        trails, self._open = self._still_open(), []
        for at, trail in enumerate(trails):
            if is_exposed and trail.is_due(None):  # whatever changes from here on may not be this write's doing
                trail.mark(None, order, copy=False)
            if at < len(trails) - _MOST_OPEN or len(trail.marks) >= MOST_MARKS:
                trail.close(order)
            else:
                self._open.append(weakref.ref(trail))
        self._tidy()

    def _count_copy(self, trail: Trail) -> None:
        self._copies.append((weakref.ref(trail), trail.span.nbytes))
        self._copied_bytes += trail.span.nbytes
        while self._copied_bytes > max(_SMALL, _COPIES * trail.span.storage_bytes):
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
        self.bumps.settle(entries)
        self._untouched.forget_the_dead()
        self._until_tidy = 64 + 2 * len(entries)
