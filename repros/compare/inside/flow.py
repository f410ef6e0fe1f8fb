"""In a closer look: which entry holds each tensor's present values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from repros.compare import sketches
from repros.compare.inside.journal import Journal
from repros.compare.inside.sketching import sketch_of
from repros.compare.recording import Entry
from repros.watch.api import Span, local_part

_MOST_VIEWS = 256  # of one storage


@dataclass(slots=True)
class _View:
    span: Span
    entry: Entry | None  # None: it has been allocated, and holds nothing yet
    era: int | None  # in which its values were last known. None once something has written there
    is_written: bool = False


class Flow:
    """Tensors are known by their memory, so `.data`, views and writes all lead to the right entry."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._era = journal, 0
        self._views: dict[int, dict[object, _View]] = {}  # by the storage's key, and the view's place. Oldest first
        self._unseen: dict[int, Entry] = {}  # by the storage's key: how to tell of a write that no call made

    def look_again(self) -> None:
        """From now on, a tensor may have been changed out of sight."""
        self._era += 1
        self._views = {key: views for key, views in self._views.items() if not next(iter(views.values())).span.freed}
        self._unseen = {key: entry for key, entry in self._unseen.items() if key in self._views}

    def _put(self, span: Span, entry: Entry | None, is_written: bool = False) -> None:
        views = self._views.setdefault(span.key, {})
        views.pop(span.place, None)
        views[span.place] = _View(span, entry, self._era, is_written)
        if len(views) > _MOST_VIEWS:
            del views[next(iter(views))]

    def _overlapping(self, span: Span) -> list[_View]:
        """The newest first."""
        return [each for each in reversed(self._views.get(span.key, {}).values()) if each.span.may_overlap(span)]

    def made(self, tensor: Tensor, entry: Entry | None) -> None:
        self._put(Span(tensor), entry)

    def written(self, tensor: Tensor, entry: Entry) -> None:
        for view in self._overlapping(span := Span(tensor)):
            view.era = None
        self._unseen.pop(span.key, None)
        self._put(span, entry, is_written=True)

    def will_be_written(self, tensor: Tensor, how: Entry) -> None:
        """Out of sight. The entry is made when the tensor is next read."""
        self.read(tensor)
        for view in self._overlapping(span := Span(tensor)):
            view.era = None
        self._unseen[span.key] = how

    def read(self, tensor: Tensor) -> Entry | None:
        span = Span(tensor)
        own = self._views.get(span.key, {}).get(span.place)
        if own and own.era == self._era:
            return own.entry
        near = self._overlapping(span)
        if near and all(each.entry is None and each.era is not None for each in near):
            return None
        sketch = sketch_of(tensor, may_be_masked=True)
        if own and own.entry and sketches.is_same(own.entry.sketch, sketch):
            own.era = self._era
            return own.entry
        writer = next((each for each in near if each.is_written), near[0] if near else None)
        sources = list(dict.fromkeys(each.entry for each in (own, writer) if each and each.entry))
        how = self._unseen.get(span.key) or Entry("read", "read", sketch, self._journal.here())
        has_weights = tensor.requires_grad or any(each.has_weights for each in sources)
        entry = self._journal.add(replace(how, sketch=sketch, inputs=numbers(sources), has_weights=has_weights))
        self._put(span, entry)
        return entry

    def read_all(self, tensors: Iterable[Tensor | None]) -> list[Entry]:
        return [entry for each in readable(tensors) if (entry := self.read(each))]


def readable(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [part for each in tensors if each is not None and (part := local_part(each)) is not None]


def numbers(entries: Sequence[Entry]) -> tuple[int, ...]:
    return tuple(each.number for each in entries)
