"""Which tensors are saved for backward, and what has been written over them since."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from repros import compat
from repros.explainer.memory import Span, fingerprint, is_readable, key_of, same_values, unobserved
from repros.explainer.sites import Site

_SWEEP_EVERY = 4096
_MOST_LATER_WRITES = 8  # each keeps a copy


@dataclass(frozen=True)
class Write:
    site: Site | None
    op: str
    span: Span | None
    agent: str  # the part of PyTorch that wrote on the user's behalf, if any


class Saved:
    """One saved tensor. It lives as long as autograd keeps it, because it is what our pack hook returns.

    Without other hooks it holds the tensor, as autograd would. Under them it only knows its span.
    """

    tensor: Tensor | None = None
    span: Span | None = None
    version = 0
    made_by: str | None = None  # for an output, whose own grad_fn is cut off here
    payload: Any = None  # what the user's pack hook returned
    attributes: tuple[str, ...] = ()
    recomputed: Saved | None = None  # the tensor that a checkpoint made in its place
    spoiled_by: Saved | None = None  # an overwritten tensor that a checkpoint recomputed this from
    unread = False  # backward ignores its values
    before: Tensor | None = None  # its values, copied just ahead of the first write
    checksum: Tensor | None = None  # only if its memory is reachable from outside torch
    changed_by: Write | None = None
    bumped_by: Write | None = None
    later: tuple[tuple[Write, Tensor], ...] = ()  # writes from other lines, with the values just ahead of each
    source: weakref.ref[Tensor] | None = None  # under the user's hooks, for attributes that are set after the save

    def __init__(self, tensor: Tensor, site: Site | None, node_number: int) -> None:
        self.site, self.node_number, self.source_id = site, node_number, id(tensor)

    def values(self) -> Tensor | None:
        if self.tensor is not None:
            return self.tensor.detach() if is_readable(self.tensor) else None
        return self.span.tensor() if self.span else None

    def where(self) -> Span | None:
        return Span(self.tensor) if self.tensor is not None and is_readable(self.tensor) else self.span

    def is_spoiled_in(self, unpacked: Tensor) -> bool:
        """Whether backward is getting changed values. A hook that copied has the old ones, and is safe."""
        now = self.values()
        if self.unread or now is None or not is_readable(unpacked) or not same_values(unpacked, now):
            return False
        if self.checksum is not None:
            return not self.checksum.equal(fingerprint(now))
        return self.before is not None and not same_values(unpacked, self.before)


def _share_a_counter(one: Tensor, other: Tensor) -> bool:
    """Views and `detach` share a version counter and `.data` does not. Only moving it tells which."""
    if other.is_inference() or one._version != other._version:
        return False
    version = one._version
    compat.set_version(one, version + 1)
    shared: bool = other._version != version
    compat.set_version(one, version)
    return shared


class Ledger:
    def __init__(self) -> None:
        self.by_key: dict[int, list[weakref.ref[Saved]]] = {}
        self.suspects: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._exposed: dict[int, Span] = {}
        self._until_sweep = _SWEEP_EVERY

    def add(self, saved: Saved, tensor: Tensor) -> None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:
            key = key_of(tensor)
        else:
            key = storage._cdata
            if key in self._exposed or compat.borrows_memory(storage):
                self._checksum(saved)
        self.by_key.setdefault(key, []).append(weakref.ref(saved))
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self.sweep()

    def move(self, saved: Saved, tensor: Tensor) -> None:
        """Assigning to `.data` has put the saved object on other memory."""
        saved.span = Span(tensor) if saved.span and is_readable(tensor) else None
        self.add(saved, tensor)

    def sweep(self) -> None:
        """Drop what autograd has freed, so that memory stays flat."""
        for key, references in list(self.by_key.items()):
            if alive := [reference for reference in references if reference() is not None]:
                references[:] = alive
            else:
                self.by_key.pop(key, None)
        self._exposed = {key: span for key, span in list(self._exposed.items()) if not span.freed}
        self._until_sweep = _SWEEP_EVERY + len(self.by_key)

    def on(self, key: int) -> Iterator[Saved]:
        return filter(None, [reference() for reference in self.by_key.get(key, ())])

    @staticmethod
    def _checksum(saved: Saved) -> None:
        with unobserved():
            if saved.checksum is None and saved.before is None and (values := saved.values()) is not None:
                saved.checksum = fingerprint(values)

    def expose(self, tensor: Tensor) -> None:
        """Its address has left torch, so from now on a write may come with no operator."""
        if is_readable(tensor):
            self._exposed[key_of(tensor)] = Span(tensor)
            for saved in self.on(key_of(tensor)):
                self._checksum(saved)

    def before_write(self, saved: Saved, target: Tensor, write: Write, bumps_first: bool = False) -> bool:
        """Prepare for `write`, and say whether it may change the values of `saved`."""
        kept = saved.tensor
        lead = bumps_first and saved.bumped_by is None
        if kept is not None and kept._version - saved.version in (0, lead) and _share_a_counter(kept, target):
            saved.bumped_by = write  # unless the operator leaves the counter alone; then a later one replaces it
        where = saved.where()
        if saved.unread or where is None or write.span is None or not where.may_overlap(write.span):
            return False
        if (values := saved.values()) is None:
            return False
        if saved.before is None:
            if saved.checksum is not None and not saved.checksum.equal(fingerprint(values)):
                return False  # something unseen got there first, and must not be blamed on this write
            saved.before = values.clone()
        elif same_values(values, saved.before):
            saved.changed_by, saved.later = None, ()  # a collective turned out to change nothing
        elif saved.changed_by:
            previous = saved.later[-1][0] if saved.later else saved.changed_by
            if write.site != previous.site and len(saved.later) < _MOST_LATER_WRITES:
                saved.later += ((write, values.clone()),)
        return True

    def after_write(self, saved: Saved, write: Write, finished: bool = True) -> None:
        """A collective has not `finished` when its operator returns, so it stays under suspicion."""
        now = saved.values()
        if finished and now is not None and saved.before is not None and same_values(now, saved.before):
            saved.before, saved.changed_by, saved.later = None, None, ()  # nothing changed, or it was put back
            self.suspects.discard(saved)
        else:
            saved.changed_by = saved.changed_by or write
            self.suspects.add(saved)
