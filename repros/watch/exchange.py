"""Each rank posts what it knows, and reads what others have posted. No collective is used, since that could hang.

On one machine a page is a file in memory: cheap enough to write before each collective, and still readable when its
rank has died. The job's store says where the pages are, and carries copies to other machines.
"""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from repros.watch.events import WorldStart
from repros.watch.guard import Guard

_NEAR = 8  # ranks on either side, which are looked for at the start
_PATIENCE = 2.0  # seconds to wait for them then
_MOST_SEARCHES = 16  # for others, by the job's own threads
_TURN = 0.25  # seconds
_ABSENT = "absent"  # in torch 2.2, compare_set crashes the process if it returns a single byte
_STORE_TIMEOUT = datetime.timedelta(seconds=10)


@contextlib.contextmanager
def _locked(descriptor: int, how: int) -> Iterator[None]:
    fcntl.flock(descriptor, how)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _machine() -> str:
    """Containers on one machine count as apart if they cannot see each other's processes."""
    return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"


def _open(address: str) -> int | None:
    """None if only the store can carry it. Raises FileNotFoundError if it has gone."""
    machine, path, name = address.split()
    try:
        if machine != _machine():
            return None
        if name not in os.readlink(path):
            raise FileNotFoundError(path)
        return os.open(path, os.O_RDONLY)
    except PermissionError:
        return None


def _connect() -> Callable[[], Any]:
    """A way to the job's store. A TCP client serves one call at a time, and NCCL waits in the job's for other ranks.

    No other store blocks so. Those are asked for anew each time, since keeping one would keep its file.
    """
    default = dist.distributed_c10d._get_default_store
    store: Any = default()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        with contextlib.suppress(RuntimeError):
            # The job's own prefix cannot be read, and other jobs may share the server. The first rank's name counts.
            prefix = default().compare_set("repros/prefix", "", uuid.uuid4().hex).decode()
            own = dist.PrefixStore(prefix, dist.TCPStore(store.host, store.port, timeout=_STORE_TIMEOUT))
            return lambda: own
    return default


class RankExchange:
    """`each_turn` is called a few times a second, on a thread of its own."""

    def __init__(self, topic: str, world: WorldStart, each_turn: Callable[[], object], guard: Guard) -> None:
        self.world, self._each_turn, self._store = world, each_turn, _connect()
        self._prefix, self._pid = f"repros/{world.name}/{topic}", os.getpid()
        self._pages: dict[int, int | None] = {}  # of the ranks that have been found: None for a far one
        self._copies: dict[int, bytes] = {}  # of far pages
        self._wanted: set[int] = set()
        self._searches = 0
        self.is_cut_off = False  # the store did not answer, when it was last asked
        self._posted = self._sent = b""
        self._lock, self._is_over = threading.RLock(), threading.Event()
        name = uuid.uuid4().hex
        self._own = os.memfd_create(name)
        with contextlib.suppress(RuntimeError):
            address = f"{_machine()} /proc/{self._pid}/fd/{self._own} {name}"
            self._store().set(f"{self._prefix}/address/{world.rank}", address)
        self._find_the_near(_PATIENCE if world.is_new else 0)
        self._thread = threading.Thread(target=guard(self._run), name="repros", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        """It is closed in a fork."""
        return not self._is_over.is_set() and os.getpid() == self._pid

    @property
    def _has_far(self) -> bool:
        return self.world.size > 2 * _NEAR or None in self._pages.values()

    def _fetch(self, key: str) -> bytes | None:
        # Unlike `get`, it does not wait for the key.
        value: bytes = self._store().compare_set(f"{self._prefix}/{key}", "", _ABSENT)
        return None if value == _ABSENT.encode() else value

    def _find(self, rank: int) -> bool:
        if rank not in self._pages and (address := self._fetch(f"address/{rank}")):
            with contextlib.suppress(FileNotFoundError):  # it is an earlier block's
                self._pages[rank] = _open(address.decode())
        return rank in self._pages

    def _find_the_near(self, patience: float) -> None:
        world, deadline = self.world, time.monotonic() + patience
        with contextlib.suppress(RuntimeError):
            for rank in {(world.rank + offset) % world.size for offset in range(-_NEAR, _NEAR + 1)} - {world.rank}:
                while not self._find(rank) and time.monotonic() < deadline:
                    time.sleep(0.005)

    def post(self, value: object) -> None:
        with self._lock:
            if self.is_open:
                self._posted = json.dumps(value).encode()
                with _locked(self._own, fcntl.LOCK_EX):
                    os.ftruncate(self._own, os.pwrite(self._own, self._posted, 0))

    def look_for(self, rank: int) -> None:
        """A page can be found only while its rank has it open, and read ever after."""
        if rank not in self._pages and self._searches < _MOST_SEARCHES:
            self._searches += 1
            with contextlib.suppress(RuntimeError, ValueError):
                self._find(rank)

    def read(self, rank: int) -> Any:
        """What that rank last posted, or None. From another machine it comes a moment late."""
        self.look_for(rank)
        with self._lock:
            if (page := self._pages.get(rank)) is None:
                self._wanted.add(rank)
                text = self._copies.get(rank)
            else:
                with _locked(page, fcntl.LOCK_SH):
                    text = os.pread(page, os.fstat(page).st_size, 0)
        return json.loads(text) if text else None

    def neighbours(self, ranks: Sequence[int]) -> set[int]:
        """If the ranks of a group disagree, two neighbours do."""
        at = ranks.index(self.world.rank)
        return {ranks[at - 1], ranks[(at + 1) % len(ranks)]} - {self.world.rank}

    def all_near(self, ranks: Sequence[int]) -> set[int] | None:
        """The other ranks of a group, unless they are too many to read at each collective."""
        return set(ranks) - {self.world.rank} if len(ranks) <= 2 * _NEAR else None

    def never_found(self, groups: Iterable[Sequence[int]]) -> list[int]:
        """This rank's neighbours in those groups that have posted nothing."""
        return sorted(set().union(*map(self.neighbours, groups)) - self._pages.keys())

    def is_near(self, rank: int) -> bool:
        return self._pages.get(rank) is not None

    def far(self, ranks: Iterable[int]) -> set[int]:
        """Those that are known to be on other machines."""
        return {rank for rank in ranks if rank in self._pages and not self.is_near(rank)}

    def wait_for(self, ranks: Iterable[int], is_last: Callable[[Any], object]) -> None:
        """For a moment, until each has posted its last page. The store may go with whichever rank leaves first."""
        ranks, deadline = list(ranks), time.monotonic() + _PATIENCE
        while True:
            self._wanted.update(ranks)
            self.sync()
            ranks = [rank for rank in ranks if not ((page := self.read(rank)) and is_last(page))]
            if not ranks or self.is_cut_off or time.monotonic() > deadline:
                return
            time.sleep(0.02)

    def sync(self) -> None:
        """With the store, which may have gone with the rank that served it."""
        try:
            if self._has_far and (posted := self._posted) != self._sent:
                self._store().set(f"{self._prefix}/page/{self.world.rank}", posted)
                self._sent = posted
            for rank in sorted(self._wanted):
                self._wanted.discard(rank)
                if self._find(rank) and not self.is_near(rank) and (text := self._fetch(f"page/{rank}")):
                    self._copies[rank] = text
            self.is_cut_off = False
        except (RuntimeError, ValueError):
            self.is_cut_off = True

    def _run(self) -> None:
        while not self._is_over.wait(_TURN * max(1, self.world.size / 32)):
            self.sync()
            self._each_turn()

    def _leave_the_store(self) -> None:
        """Rank 0 may be serving it, so it stays a moment for those who still read."""
        key, deadline = f"{self._prefix}/closed", time.monotonic() + _PATIENCE
        with contextlib.suppress(RuntimeError, ValueError):
            closed = self._store().add(key, 1)
            while self.world.rank == 0 and closed < self.world.size and time.monotonic() < deadline:
                time.sleep(0.02)
                closed = self._store().add(key, 0)

    def close(self) -> None:
        """Those who have found the page keep it."""
        if not self.is_open:
            return
        self._is_over.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_PATIENCE)
        self._wanted.clear()
        self.sync()
        if self._has_far and not self.is_cut_off:
            self._leave_the_store()
        with self._lock:
            for page in (self._own, *self._pages.values()):
                if page is not None:
                    os.close(page)
            self._pages.clear()
        self._store = dist.distributed_c10d._get_default_store  # to free the connection

    def withdraw(self) -> None:
        """Close it and leave nothing to be read, as a page that is no longer kept up would mislead."""
        if self.is_open:
            self.post(None)
            self.close()
