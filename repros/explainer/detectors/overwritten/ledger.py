"""Which tensors are saved for backward, and what has been written over them since."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from repros.explainer.detectors.overwritten.entry import Entry, Suspicion
from repros.explainer.detectors.overwritten.history import MOST_SNAPSHOTS, WriteHistory, WriteRecord
from repros.explainer.detectors.overwritten.storage import Storage
from repros.watch.api import (
    PLAIN,
    Operator,
    Span,
    Watch,
    WeakSet,
    address_of,
    borrows_memory,
    events,
    is_readable,
    is_traced,
    is_wrapper,
    key_of,
    parts_of,
    sparse_values,
    unobserved,
    version_if_any,
    version_of,
    without_history,
    writer,
)

_SWEEP_EVERY = 4096
_OPAQUE = "A {} was saved, and explain cannot find the tensors inside it. Only its version is checked."
_UNREADABLE = "A sparse, nested or quantized tensor was written to before backward used it, and was not checked."
_REFILLED = (
    "A saved tensor's memory was freed and filled again, as FSDP1 and offloading do. "
    "Whether it got the same values back was not checked."
)


class Ledger:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._order = itertools.count()
        self._fresh: dict[int, list[weakref.ref[events.Saved | Entry]]] = {}  # by storage: saved since its last write
        self._written: dict[int, weakref.ref[Storage]] = {}
        self._exposed: dict[int, Span] = {}
        self._gathered: dict[int, tuple[Span, Span, int]] = {}  # the whole, its shard, and when it last was
        self._copied: list[WeakSet[WriteHistory]] = [WeakSet(), WeakSet()]  # last step, and this
        self.to_be_copied: WeakSet[events.Saved] = WeakSet()  # when a recomputation repeats a write
        self._bumping: set[tuple[object, str]] = set()  # lines, with their operators, known to move the counter
        self._until_sweep = _SWEEP_EVERY

    def add(self, saved: events.Saved, tensor: Tensor, may_hold: bool = False) -> None:
        if saved.kept is not None and type(tensor) in PLAIN:
            self._enter(saved, tensor)  # most are never written to, and never need an entry
            return
        entries = saved.attached[self] = []
        is_wrapped = is_wrapper(tensor)
        for part in parts_of(tensor) if is_wrapped else [tensor]:
            source = part if is_wrapped or saved.kept is None else saved.kept
            entry = Entry(saved, address_of(source), next(self._order))
            if is_wrapped:
                entry.span = Span(part)
            elif saved.kept is None:
                entry.remember(part, may_hold)
            entries.append(entry)
            self._enter(entry, part)
        if not entries and not is_traced(tensor):
            self._watch.note(_OPAQUE.format(type(tensor).__name__))

    def entries(self, saved: events.Saved) -> list[Entry]:
        if self not in saved.attached and saved.kept is not None:
            saved.attached[self] = [Entry(saved, address_of(saved.kept), next(self._order))]
        entries: list[Entry] = saved.attached.get(self, [])
        return entries

    def saves_since_write(self, key: int) -> Iterator[events.Saved | Entry]:
        return (record for each in self._fresh.get(key, ()) if (record := each()))

    def _entry(self, record: events.Saved | Entry) -> Entry:
        return self.entries(record)[0] if isinstance(record, events.Saved) else record

    def _enter(self, record: events.Saved | Entry, tensor: Tensor) -> None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:
            key, is_borrowed = address_of(tensor), False
            if (values := sparse_values(tensor)) is not None:
                self._fresh.setdefault(key_of(values), []).append(weakref.ref(record))
        else:
            key, is_borrowed = address_of(storage), borrows_memory(storage)
        self._fresh.setdefault(key, []).append(weakref.ref(record))
        if key in self._gathered:
            entry = self._entry(record)
            entry.shard = shard = Entry(events.Saved(entry.site, -1, None), 0, entry.order)
            shard.span = self._gathered[key][1]
            self._fresh.setdefault(shard.span.key, []).append(weakref.ref(shard))
        elif is_borrowed or key in self._exposed:
            self.exposed(events.AddressTaken(tensor))
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self._sweep()

    def _sweep(self) -> None:
        """Drop what autograd has freed, so that memory stays flat."""
        alive = 0
        for key, references in list(self._fresh.items()):
            references[:] = [each for each in references if each() is not None]
            alive += len(references)
            if not references:
                self._fresh.pop(key, None)
        self._written = {key: each for key, each in list(self._written.items()) if each() is not None}
        self._exposed = {key: span for key, span in list(self._exposed.items()) if not span.freed}
        self._gathered = {key: each for key, each in list(self._gathered.items()) if not each[0].freed}
        self._until_sweep = _SWEEP_EVERY + alive + len(self._written) + len(self._exposed)

    def _storage(self, key: int) -> Storage | None:
        """The record of a storage that has live saves, brought up to date."""
        storage = reference() if (reference := self._written.get(key)) else None
        for entry in [self._entry(record) for each in self._fresh.pop(key, ()) if (record := each())]:
            if (span := entry.where()) is None or span.key == key:
                if storage is None:
                    storage = Storage()
                    self._written[key] = weakref.ref(storage)
                storage.adopt(entry)
        return storage

    def writing(self, write: events.Write) -> None:
        for target in write.targets:
            if type(target) in PLAIN or not is_wrapper(target):
                key = key_of(target)
                if key in self._fresh or key in self._written:
                    self.before(write, target, target)
            else:
                for part in parts_of(target):
                    self.before(write, target, part)

    def before(self, write: events.Write, target: Tensor, part: Tensor) -> None:
        """Prepare for a write to `part`, which is `target` or lies inside it."""
        key, operator = key_of(part), write.operator
        if (storage := self._storage(key)) is None:
            return
        agent = "batch norm" if operator.is_batch_norm else writer()
        if agent == "fsdp" and key in self._gathered:
            return
        span = Span(part) if is_readable(part) else None
        order, site = next(self._order), self._watch.here()
        written = WriteRecord(order, site, operator.name, span, agent, operator.is_opaque, target.requires_grad)
        can_copy = span is not None and self._watch.can_use_tensors()
        with unobserved():
            if operator.rebinds and span and can_copy:
                self._add_wholes(storage, part, span)
                moving = storage.give_up(address_of(part))
                self._snapshot_moving(moving, written)
                self._watch.after_write(write, partial(self._moved, moving, part))
            elif can_copy:
                storage.last_by_line[written.line] = written
                bumped = target if (written.line, written.op) in self._bumping and not target.is_inference() else None
                self._copied[1].update(storage.take_snapshot(written, written.order, bumped))
        version = version_if_any(target) if storage.has_kept else None
        copied = can_copy and not operator.rebinds
        self._watch.after_write(write, partial(self._after, storage, written, operator, target, version, copied))

    def _after(
        self,
        storage: Storage,
        written: WriteRecord,
        operator: Operator,
        target: Tensor,
        version: int | None,
        copied: bool,
    ) -> None:
        # A collective's data may be yet to arrive, and what changes then is still its doing.
        is_over = not operator.is_collective
        if version is not None and (version_of(target) != version or not is_over):
            storage.versions.add(written, without_history(target), is_over)
        if copied and written.span:
            with unobserved():
                storage.after_write(written.order, written.span.key in self._exposed and is_over)

    def _add_wholes(self, storage: Storage, tensor: Tensor, span: Span) -> None:
        """A checkpoint that read a view of `tensor` will take that view again, from wherever `tensor` has moved."""
        views = [each for each in storage.entries() if each.source != address_of(tensor)]
        for view in {id(each.wholes): each for each in views if each.span and each.span.may_overlap(span)}.values():
            if view.wholes is not None:
                whole = Entry(events.Saved(view.site, -1, "checkpoint"), address_of(tensor), view.order)
                whole.span = span
                view.wholes.append(whole)
                storage.adopt(whole)

    def _snapshot_moving(self, entries: list[Entry], written: WriteRecord) -> None:
        """They part from the saves that stay behind, so they get histories of their own."""
        own: dict[WriteHistory, WriteHistory] = {}
        for entry in entries:
            if (shared := entry.history) is not None:
                if shared not in own:
                    history = own[shared] = WriteHistory(shared.span, {})
                    history.snapshots = list(shared.snapshots)
                    if history.is_due(written):
                        history.take_snapshot(written, written.order, copy=True)
                    self._copied[1].add(history)
                entry.history = own[shared]
                entry.history.saves.add(entry)
                shared.saves.discard(entry)

    def _moved(self, entries: list[Entry], tensor: Tensor) -> None:
        if not entries or not is_readable(tensor):
            return
        span = Span(tensor)
        for entry in entries:
            entry.span, entry.moves = span, entry.moves + 1
            if entry.history is not None:
                entry.history.span = span
            # Stop tracking it after this many, or a graph that is never freed would cost time in every step.
            if entry.moves < MOST_SNAPSHOTS:
                self._fresh.setdefault(span.key, []).append(weakref.ref(entry))

    def exposed(self, exposure: events.AddressTaken) -> None:
        for part in parts_of(exposure.tensor):
            span = Span(part)
            self._exposed[span.key] = span
            self._until_sweep -= 1
            storage = self._storage(span.key)
            if storage and span.key not in self._gathered and self._watch.can_use_tensors():
                with unobserved():
                    storage.take_snapshot(None, order := next(self._order))
                    storage.after_write(order, is_exposed=True)
        if self._until_sweep < 0:
            self._sweep()

    def released(self, release: events.StorageShrunk) -> None:
        if storage := self._storage(release.key):
            storage.release()

    def gathered(self, gather: events.Gathered) -> None:
        wholes, shards = parts_of(gather.whole), parts_of(gather.shard)
        if len(wholes) == len(shards) == 1:
            whole = Span(wholes[0])
            self._gathered[whole.key] = whole, Span(shards[0]), next(self._order)

    def age(self) -> None:
        """A copy lasts for its step and the next. A graph that is never freed then costs only a checksum."""
        old, recent = map(list, self._copied)
        self._copied = [self._copied[1], WeakSet()]
        for history in recent:
            # Autograd's own check will fail for every save, so their values no longer matter.
            if history.snapshots and history.saves and all(save.is_stale for save in history.saves):
                if len(history.snapshots) == 1 and (write := history.snapshots[0].write):
                    self._bumping.add((write.line, write.op))
                history.give_up()
        for history in old:
            with unobserved():
                history.drop_copies()

    def nodes_with_copies(self) -> set[int]:
        histories = [history for histories in self._copied for history in histories if history.before is not None]
        copied = {save.node_number for history in histories for save in history.saves}
        return copied | {saved.node_number for saved in self.to_be_copied}

    def is_suspect(self, entry: Entry) -> bool:
        """This is known without looking at any value."""
        if entry.unread:
            return False
        if entry.released and entry.shard is None:
            self._watch.note(_REFILLED)
        elif entry.storage and entry.span is None:
            self._watch.note(_UNREADABLE)
        return bool(entry.history and entry.history.snapshots) or self._shard_history(entry) is not None

    def _shard_history(self, entry: Entry) -> WriteHistory | None:
        """A write to the shard reaches backward only if the whole has been gathered again since."""
        history = entry.shard.history if entry.shard else None
        gathered = self._gathered.get(entry.span.key) if history and entry.where() and entry.span else None
        return (
            history if history and gathered and history.snapshots and history.snapshots[0].order < gathered[2] else None
        )

    def suspicion(self, entry: Entry, now: Tensor) -> Suspicion | None:
        """Of a suspect entry whose values are `now`."""
        assert entry.span is not None
        if (history := self._shard_history(entry)) and (shard := history.span.tensor()) is not None:
            return Suspicion(entry.site, entry.span, history.changes(shard), history.span)
        if entry.history and entry.history.snapshots:
            return Suspicion(entry.site, entry.span, entry.history.changes(now))
        return None
