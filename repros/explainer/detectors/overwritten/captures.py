"""What a checkpoint's forward read that its recomputation will read again, and not make anew."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from repros.explainer.detectors.overwritten.entry import Entry
from repros.explainer.detectors.overwritten.ledger import Ledger
from repros.watch.api import (
    Site,
    Span,
    Watch,
    WeakStorages,
    address_of,
    base_of,
    events,
    has_dispatch_mode,
    history_of,
    is_readable,
    key_of,
    parts_in,
    tensors_in,
    version_of,
    was_made_since,
)


def _lies_in(entry: Entry, keys: set[int]) -> bool:
    span = entry.where() if keys else None
    return span is not None and span.key in keys


class Captures:
    def __init__(self, watch: Watch, ledger: Ledger, site: Site | None, inputs: Sequence[object]) -> None:
        """`inputs` are a reentrant checkpoint's, which autograd saves once the forward is over."""
        self._watch, self._ledger, self._site = watch, ledger, site
        self._inputs = set(map(key_of, parts_in(tensors_in(inputs))))
        self._own: dict[int, list[events.Saved]] = {}  # the storages that the forward has made, each with its saves
        self._used = WeakStorages()  # those of them that it went on to read or save
        self._outputs_saved: list[events.Saved] = []  # by the operator that is running
        self._written: set[int] = set()
        self._entries: dict[object, Entry] = {}  # a parameter by its object, and any other tensor by its place
        self._by_source: dict[int, Entry] = {}  # assigning to `.data` moves a tensor from its place
        # Each of these stands for any tensor in its storage.
        self._survivors: list[Entry] = []
        self._wholes: list[Entry] = []  # the ledger adds those that move from beneath a view
        self.audited: list[Entry] = []
        # Its own storages that it wrote to under a dispatch mode, which may have cached them. Then those that live on.
        self.changed: set[int] = set()

    def in_forward(self, operation: events.Operation) -> None:
        own, site = self._own, None
        for tensor in parts_in(operation.read):
            if (key := key_of(tensor)) not in own:
                site = site or self._watch.here(is_routine=True)
                self._capture(tensor, site)
            else:
                self._used.add(key, tensor)
        written = set()
        if operation.operator.written:
            written = set(map(key_of, parts_in(operation.targets)))
            self._written |= written - own.keys()
            if has_dispatch_mode():
                self.changed |= written & own.keys()
            for key in written:
                if saves := own.get(key):
                    self._ledger.to_be_copied.update(saves)
                    own[key] = []
        for key in map(key_of, parts_in(operation.outputs)):
            if key not in written:
                own[key] = self._outputs_saved
        self._outputs_saved = []

    def _entries_for(self, tensor: Tensor, site: Site | None) -> list[Entry]:
        self._ledger.add(saved := events.Saved(site, -1, "checkpoint"), tensor)
        entries = self._ledger.entries(saved)
        for entry in entries:
            entry.wholes = self._wholes
        return entries

    def _capture(self, tensor: Tensor, site: Site | None) -> None:
        if (base := base_of(tensor)) is None:
            base = tensor
        if base.requires_grad:
            node = history_of(base)
            # Autocast's cache hands the forward an earlier cast, and the recomputation the weight itself.
            if node and node.name() == "ToCopyBackward0" and hasattr(source := node.next_functions[0][0], "variable"):
                self._capture(source.variable, site)
            if node is None and base.numel() == tensor.numel():  # a transposed weight, say
                tensor = base
        for entry in self._entries_for(tensor, site):
            first = self._entries.setdefault(entry.span.place if entry.span else entry.source, entry)
            self._by_source.setdefault(entry.source, first)

    def will_make_anew(self, save: events.Save) -> bool:
        """Then this save of the forward needs no entry: backward reads the recomputation's."""
        tensor, saved = save.tensor, save.saved
        if type(tensor) is not Tensor:
            return False
        key = key_of(tensor)
        if (saves := self._own.get(key)) is not None:
            saves.append(saved)
        if not version_of(tensor) and base_of(tensor) is None and was_made_since(tensor, saved.node_number):
            self._outputs_saved.append(saved)
        elif saves is None:
            return False
        self._used.add(key, tensor)
        return True

    def forward_ended(self) -> None:
        # What lives on may be a cache or a lazy parameter, which the recomputation finds ready.
        for survivor in self._used.still_alive():
            self._survivors += self._entries_for(survivor, self._site)
        if self.changed:
            self.changed &= {span.key for each in self._survivors if (span := each.where())}
        # An input that the forward left alone is watched as a saved tensor from here on.
        if saved := self._inputs - self._written:
            self._entries = {name: each for name, each in self._entries.items() if not _lies_in(each, saved)}
            self._by_source = {name: each for name, each in self._by_source.items() if not _lies_in(each, saved)}
        self._own, self._used, self._outputs_saved = {}, WeakStorages(), []

    def has_lost_an_input(self, inputs: Sequence[object]) -> bool:
        """Whether the forward wrote to one, and the recomputation gets it in other memory, which no entry is for."""
        written = self._inputs & self._written
        return bool(written) and not written <= set(map(key_of, parts_in(tensors_in(inputs))))

    def from_outside(self) -> list[Entry]:
        return list(self._entries.values())

    def may_differ(self) -> bool:
        """Whether any has been written to, or the recomputation will write to one as the forward did."""
        for entry in (*self._entries.values(), *self._survivors, *self._wholes):
            if self._ledger.is_suspect(entry) or _lies_in(entry, self._written):
                return True
        return bool(self.changed)

    def holding(self, tensor: Tensor) -> list[Entry]:
        """The entries for a tensor that the recomputation reads, the closest first."""
        found = []
        for each in (tensor, base_of(tensor)):
            if each is not None and is_readable(each):
                place = Span(each).place
                entry = self._entries.get(place) or self._by_source.get(address_of(each))
                if entry and (span := entry.where()) and span.place == place:
                    found.append(entry)
        wholes = (*self._wholes, *self._survivors)
        return found or [each for each in wholes if each.span and each.span.key == key_of(tensor)]

    def clear(self) -> None:
        for entries in (self._entries, self._by_source, self._survivors, self._wholes, self.audited):
            entries.clear()
