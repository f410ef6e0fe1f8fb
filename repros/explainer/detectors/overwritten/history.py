"""What a saved tensor held ahead of each write that may have changed it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from repros.watch.api import Flag, Site, Span, WeakSet, values

MOST_SNAPSHOTS = 8


class WriteRecord(NamedTuple):
    order: int
    site: Site | None
    op: str
    span: Span | None
    agent: str  # the part of PyTorch that wrote on the user's behalf, if any
    is_opaque: bool  # it may have written nothing
    has_history: bool  # the tensor that it went through

    @property
    def line(self) -> object:
        return self.site and self.site[:2]


@dataclass
class Snapshot:
    """The values just ahead of `write`, which is None for whatever may write unseen."""

    write: WriteRecord | None
    order: int
    copy: Tensor | None = None  # only a copy can prove that a change does no harm
    _checksum: Tensor | None = None

    @property
    def checksum(self) -> Tensor:
        if self._checksum is None:
            assert self.copy is not None
            self._checksum = values.fingerprint(self.copy)
        return self._checksum

    def differs_from(self, other: Snapshot) -> Flag:
        if self.copy is not None and other.copy is not None:
            return values.differs(self.copy, other.copy)
        return self.checksum != other.checksum.to(self.checksum.device)


class _Save(Protocol):
    node_number: int
    kept: Tensor | None

    @property
    def is_stale(self) -> bool: ...


class WriteHistory:
    """Shared by the saves of one span that the same writes have reached."""

    def __init__(self, span: Span, last_by_line: dict[object, WriteRecord]) -> None:
        self.span = span
        self.snapshots: list[Snapshot] = []
        self.saves: WeakSet[_Save] = WeakSet()
        self.is_open = False  # further lines' writes get snapshots
        self._last_by_line = last_by_line  # of the storage
        self._closed_at: int | None = None

    @property
    def before(self) -> Tensor | None:
        return self.snapshots[0].copy if self.snapshots else None

    def is_due(self, write: WriteRecord | None) -> bool:
        """One snapshot serves for a run of writes from one line."""
        if not self.snapshots:
            return True
        last = self.snapshots[-1].write
        return (write and write.line) != (last and last.line) or (write is None) != (last is None)

    def take_snapshot(self, write: WriteRecord | None, order: int, copy: bool) -> None:
        if (now := self.span.tensor()) is not None:
            # After a checksum, a copy could prove nothing.
            copy = copy and (not self.snapshots or self.before is not None)
            self.snapshots.append(
                Snapshot(write, order, now.clone()) if copy else Snapshot(write, order, None, values.fingerprint(now))
            )

    def close(self, order: int) -> None:
        """Take no more snapshots. A later change can still be blamed, if only one line has written since."""
        self.is_open = False
        if self.snapshots and self.snapshots[-1].write is not None:
            self.take_snapshot(None, order, copy=False)
            self._closed_at = order

    def drop_copies(self) -> None:
        self.snapshots = [
            Snapshot(snapshot.write, snapshot.order, None, snapshot.checksum) for snapshot in self.snapshots
        ]

    def give_up(self) -> None:
        self.snapshots, self.is_open = [], False

    def steps(self, now: Tensor) -> list[tuple[WriteRecord | None, Snapshot]]:
        """Each write, with the values after it."""
        writes = [snapshot.write for snapshot in self.snapshots]
        if self._closed_at is not None:
            since = [write for write in self._last_by_line.values() if write.order >= self._closed_at]
            writes[-1] = since[0] if len(since) == 1 else None
        return list(zip(writes, [*self.snapshots[1:], Snapshot(None, 0, now)], strict=True))

    def changes(self, now: Tensor) -> list[tuple[WriteRecord | None, Flag]]:
        """Each write, with whether the values after it differ from those saved."""
        return [(write, self.snapshots[0].differs_from(after)) for write, after in self.steps(now)]
