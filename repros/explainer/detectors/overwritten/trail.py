"""What a saved tensor held ahead of each write that may have changed it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from repros.watch.memory import Span
from repros.watch.sites import Site
from repros.watch.values import Flag, differs, fingerprint

MOST_MARKS = 8


class Written(NamedTuple):
    order: int
    site: Site | None
    op: str
    span: Span | None
    agent: str  # the part of PyTorch that wrote on the user's behalf, if any
    is_opaque: bool  # it may have written nothing

    @property
    def line(self) -> object:
        return self.site and self.site[:2]


@dataclass
class Mark:
    """The values just ahead of `write`, which is None for whatever may write unseen."""

    write: Written | None
    order: int
    copy: Tensor | None = None  # only a copy can prove that a change does no harm
    _checksum: Tensor | None = None

    @property
    def checksum(self) -> Tensor:
        if self._checksum is None:
            assert self.copy is not None
            self._checksum = fingerprint(self.copy)
        return self._checksum

    def differs_from(self, other: Mark) -> Flag:
        if self.copy is not None and other.copy is not None:
            return differs(self.copy, other.copy)
        return self.checksum != other.checksum.to(self.checksum.device)


class _Save(Protocol):
    node_number: int
    kept: Tensor | None

    @property
    def is_stale(self) -> bool: ...


class Trail:
    """Shared by the saves of one span that the same writes have reached."""

    def __init__(self, span: Span, last_by_line: dict[object, Written]) -> None:
        self.span = span
        self.marks: list[Mark] = []
        self.saves: weakref.WeakSet[_Save] = weakref.WeakSet()
        self.is_open = False  # further lines' writes mark it
        self._last_by_line = last_by_line  # of the storage
        self._closed_at: int | None = None

    @property
    def before(self) -> Tensor | None:
        return self.marks[0].copy if self.marks else None

    def is_due(self, write: Written | None) -> bool:
        """One mark serves for a run of writes from one line."""
        if not self.marks:
            return True
        last = self.marks[-1].write
        return (write and write.line) != (last and last.line) or (write is None) != (last is None)

    def mark(self, write: Written | None, order: int, copy: bool) -> None:
        if (values := self.span.tensor()) is not None:
            # After a checksum, a copy could prove nothing.
            copy = copy and (not self.marks or self.before is not None)
            self.marks.append(
                Mark(write, order, values.clone()) if copy else Mark(write, order, None, fingerprint(values))
            )

    def close(self, order: int) -> None:
        """Take no more marks. A later change can still be blamed, if only one line has written since."""
        self.is_open = False
        if self.marks and self.marks[-1].write is not None:
            self.mark(None, order, copy=False)
            self._closed_at = order

    def drop_copies(self) -> None:
        self.marks = [Mark(mark.write, mark.order, None, mark.checksum) for mark in self.marks]

    def give_up(self) -> None:
        self.marks, self.is_open = [], False

    def history(self, now: Tensor) -> list[tuple[Written | None, Mark]]:
        """Each write, with the values after it."""
        writes = [mark.write for mark in self.marks]
        if self._closed_at is not None:
            since = [write for write in self._last_by_line.values() if write.order >= self._closed_at]
            writes[-1] = since[0] if len(since) == 1 else None
        return list(zip(writes, [*self.marks[1:], Mark(None, 0, now)], strict=True))

    def changes(self, now: Tensor) -> list[tuple[Written | None, Flag]]:
        """Each write, with whether the values after it differ from those saved."""
        return [(write, self.marks[0].differs_from(after)) for write, after in self.history(now)]
