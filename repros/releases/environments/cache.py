"""Environments on disk: under a budget, never half-built, and safe for several commands at once."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from packaging.utils import canonicalize_name

from repros.base import files
from repros.base.errors import NoAnswer, WrongCall
from repros.releases.environments.uv import Uv

GB = 10**9
DEFAULT_BUDGET_GB = 25.0
_READY = "repros.json"  # written last, so that its absence marks a half-built environment


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


@contextlib.contextmanager
def os_errors_as_no_answer() -> Iterator[None]:
    """Our own failure to write a file or start a process, as on a full disk, is not the subject's failure."""
    try:
        yield
    except OSError as error:
        raise NoAnswer(f"repros met trouble on this machine: {error}. Check the free space.") from None


def disk_usage(folder: Path) -> int:
    """Bytes used, counting once each file that environments and uv's cache share by hard link."""
    sizes: dict[int, int] = {}
    for path in (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with contextlib.suppress(OSError):  # another command may be removing files meanwhile
            status = os.lstat(path)
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


@dataclass(frozen=True)
class Entry:
    path: Path

    @property
    def notes(self) -> dict[str, Any] | None:
        """What was recorded about it, or None if it is not fit for use."""
        try:
            notes: dict[str, Any] = json.loads((self.path / _READY).read_bytes())
        except (OSError, ValueError):
            return None
        return notes if (self.path / "bin" / "python").exists() else None

    @property
    def last_used(self) -> float:
        return (self.path / _READY).stat().st_mtime if self.notes else 0.0

    @property
    def distributions(self) -> dict[str, str]:
        found = (path.stem.partition("-") for path in self.path.glob("lib/*/site-packages/*.dist-info"))
        return {canonicalize_name(name): version for name, _, version in found}

    def record(self, notes: dict[str, Any]) -> None:
        try:
            files.write_json(self.path / _READY, notes)
        except WrongCall as error:  # the path is ours, so the call was fine
            raise NoAnswer(str(error)) from None

    def invalidate(self) -> None:
        (self.path / _READY).unlink(missing_ok=True)


class Cache:
    def __init__(self, budget_gb: float | None = None) -> None:
        base = Path(os.environ.get("REPROS_CACHE_DIR") or platformdirs.user_cache_dir("repros")).expanduser()
        self.root = base.resolve() / "repros-store"  # our own folder, whatever else the user keeps in `base`
        text = os.environ.get("REPROS_CACHE_GB") or DEFAULT_BUDGET_GB if budget_gb is None else budget_gb
        try:
            self.budget = float(text) * GB
        except ValueError:
            self.budget = math.nan
        if not self.budget > 0:
            raise WrongCall(f"The cache budget {text!r} is not a positive number. Give it in GB, such as 25.")
        self.uv = Uv(self.root / "uv")

    def folder(self, name: str) -> Path:
        try:
            (self.root / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise NoAnswer(f"Cannot use {self.root}: {error.strerror}. Set REPROS_CACHE_DIR elsewhere.") from None
        return self.root / name

    @contextlib.contextmanager
    def _lock(self, name: str, kind: int) -> Iterator[None]:
        with (self.folder("locks") / name).open("w") as file:
            fcntl.flock(file, kind)
            yield

    def write_lock(self) -> contextlib.AbstractContextManager[None]:
        """One command at a time adds to the cache or takes from it."""
        return self._lock("changes", fcntl.LOCK_EX)

    def entries(self) -> list[Entry]:
        """Half-built ones first, then the least recently used."""
        return sorted((Entry(path) for path in self.root.glob("envs/*")), key=lambda entry: entry.last_used)

    def _evict(self, entry: Entry) -> bool:
        try:
            with self._lock(entry.path.name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                held = set(entry.distributions.items())
                entry.invalidate()
                shutil.rmtree(entry.path)
        except BlockingIOError:
            return False  # in use
        # Its files are hard links into uv's cache, so nothing is free until they leave that too.
        if unused := held.difference(*(other.distributions.items() for other in self.entries())):
            self.uv("cache", "clean", *{name for name, _ in unused})
        return True

    def has_room(self, needed: int) -> bool:
        return disk_usage(self.root) + needed <= self.budget and shutil.disk_usage(self.root).free >= needed

    def _shrink(self, needed: int) -> None:
        for entry in self.entries():
            if entry.notes and self.has_room(needed):
                return
            self._evict(entry)
        if not self.has_room(needed):
            self.uv("cache", "clean")

    def make_room(self, needed: int) -> None:
        """Call it only under `write_lock`, as `use` does its `build`."""
        self._shrink(needed)
        if (free := shutil.disk_usage(self.root).free) < needed:
            raise NoAnswer(
                f"it needs about {needed / GB:.1f} GB, and {self.root} has {free / GB:.1f} GB free. "
                "Free some space, or set REPROS_CACHE_DIR to a larger disk."
            )

    @contextlib.contextmanager
    def use(self, key: str, build: Callable[[Path], dict[str, Any]]) -> Iterator[Entry]:
        """The environment `key`, which nobody evicts meanwhile. If need be, `build` makes it and returns its notes."""
        entry = Entry(self.folder("envs") / key)
        with self._lock(key, fcntl.LOCK_SH):
            if entry.notes is None:
                with self.write_lock():
                    if entry.notes is None:  # or another command built it while we waited
                        self._build(entry, build)
            os.utime(entry.path / _READY)
            yield entry

    def _build(self, entry: Entry, build: Callable[[Path], dict[str, Any]]) -> None:
        shutil.rmtree(entry.path, ignore_errors=True)
        try:
            entry.record(build(entry.path))
        except BaseException:
            shutil.rmtree(entry.path, ignore_errors=True)
            raise
        self._shrink(0)

    def clean(self) -> list[Entry]:
        """Remove all that is not in use, and return what is."""
        if not self.root.exists():
            return []
        with self.write_lock():
            busy = [entry for entry in self.entries() if not self._evict(entry)]
            for name in ("uv",) if busy else ("uv", "pages", "logs", "progress"):
                shutil.rmtree(self.root / name, ignore_errors=True)
        return busy
