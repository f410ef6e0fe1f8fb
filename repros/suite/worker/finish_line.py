"""Which ranks have finished their training, as files in a trial's folder.

What a rank does after that is ours: a hang or a crash in a reference is not the case's failure, and gathering a shard
must not meet a collective that a peer is still in.
"""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FinishLine:
    folder: Path

    @contextlib.contextmanager
    def training(self, rank: int) -> Iterator[None]:
        with (self.folder / f"training{rank}").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a data loader's worker may hold the file open

    def cross(self, rank: int) -> None:
        """Then sleep until no peer is training."""
        (self.folder / f"trained{rank}").touch()
        for path in self.folder.glob("training*"):
            with path.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)

    def is_crossed(self, rank: int) -> bool:
        return (self.folder / f"trained{rank}").exists()
