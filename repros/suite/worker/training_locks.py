"""Which ranks have finished their training, as files in a trial's folder.

After its training a rank runs only our code. A hang or a crash there is not the case's failure, and gathering a shard
must not start while a peer is still in one of the case's collectives.
"""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainingLocks:
    folder: Path

    @contextlib.contextmanager
    def training(self, rank: int) -> Iterator[None]:
        with (self.folder / f"training{rank}").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a data loader's worker may hold the file open

    def finish(self, rank: int) -> None:
        """Mark this rank as finished, and sleep until no peer is training."""
        (self.folder / f"trained{rank}").touch()
        for path in self.folder.glob("training*"):
            with path.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)

    def has_finished(self, rank: int) -> bool:
        return (self.folder / f"trained{rank}").exists()
