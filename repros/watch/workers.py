"""Learn what went into a loader's first batches, in this process or in its workers, whether forked or spawned."""

from __future__ import annotations

import inspect
import itertools
import operator
import zlib
from collections import UserDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from repros.watch import generators, seeds
from repros.watch.events import Epoch, Fetch, Seeded
from repros.watch.functions import tensors_within
from repros.watch.generators import state_of
from repros.watch.guard import Guard
from repros.watch.memory import PLAIN, is_readable, unobserved
from repros.watch.weak import WeakValues

FIRST = 3  # batches of each worker in each epoch
_MOST_ITEMS, _MOST_ELEMENTS = 64, 1 << 22
_NO_BATCH = "torch._utils", "torch.utils.data._utils"  # the modules of what says that a worker has failed or run out
epochs: WeakValues[int, Epoch] = WeakValues()  # the latest of each loader, by the loader's id


def is_in_a_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def digest(batch: Any, depth: int = 4) -> int:
    """The same for equal batches, in any process. What cannot be read counts for nothing."""
    kind = type(batch)
    if kind in PLAIN and batch.is_cpu and is_readable(batch) and batch.numel():
        return generators.checksum(batch, _MOST_ELEMENTS)
    if kind in (int, float, str, bytes):
        return zlib.crc32(repr(batch).encode())
    if kind.__module__ == "numpy" and hasattr(batch, "tobytes") and batch.size < _MOST_ELEMENTS:
        return zlib.crc32(batch.tobytes())
    parts = batch.data if issubclass(kind, UserDict) else batch
    readers: Any = (dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__)  # not a subclass's own
    parts = next((read(parts) for base, read in readers if issubclass(type(parts), base)), ())
    return hash(tuple(digest(each, depth - 1) for each in itertools.islice(parts, _MOST_ITEMS if depth else 0)))


def fetched(batch: object, seeded: list[Seeded]) -> Fetch:
    """A global generator that is still as it was seeded has given nothing."""
    unused = {generators.global_state(name) for name in {each.generator for each in seeded if each.is_global}}
    idle = {each.generator for each in seeded if each.state in unused}
    return Fetch(digest(batch), [_portable(each) for each in seeded if each.generator not in idle], [])


def _rows(batch: object) -> list[int]:
    first = next((each for each in tensors_within(batch) if type(each) in PLAIN and is_readable(each)), None)
    with unobserved():
        return [] if first is None or not first.dim() else list(map(digest, first[:_MOST_ITEMS]))


def _portable(seeded: Seeded) -> Seeded:
    return replace(seeded, site=seeded.site and seeded.site._replace(module=None))


def _arrive(loader: int, place: tuple[int, int], report: Fetch | str, index: object) -> object:
    if epoch := epochs.get(loader):
        if isinstance(report, str):
            epoch.failure = report
        else:
            epoch.fetches[place] = report
    return index


class _Envelope:
    """It is sent in place of a batch's index. Unpickling it delivers the report, and gives the loader that index."""

    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._contents


class _Found(NamedTuple):
    generator: Any
    start: Seeded
    copy: Any = None
    holder: generators.Holder | None = None


class _Reporting:
    """In a worker, it stands in for the queue of batches."""

    def __init__(self, loader: int, arguments: dict[str, Any]) -> None:
        self._loader, self._worker, self._count = loader, arguments["worker_id"], 0
        self._queue, self._init, self._collate = (arguments[name] for name in ("data_queue", "init_fn", "collate_fn"))
        self._guard, self._failure = Guard(partial(setattr, self, "_failure")), ""
        self.seeded: list[Seeded] = []
        self._found: list[_Found] = []  # until the first batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def init(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        self._guard(self._find_generators)()

    def _find_generators(self) -> None:
        info: Any = torch.utils.data.get_worker_info()
        seeded_at = {key: each.site for each in map(_portable, self.seeded) for key in (each.generator, each.state)}
        for name, each in generators.global_generators().items():
            self._found.append(_Found(each, Seeded(name, state_of(each), seeded_at.get(name), is_global=True)))
        for each, holder in generators.held_generators(info.dataset, self._collate):
            name = f"the generator in `{holder.name}`" if holder else "a generator"
            start = Seeded(name, state_of(each), seeded_at.get(state_of(each)))
            self._found.append(_Found(each, start, generators.copy_of(each), holder))
        self.seeded.clear()

    def _report(self, batch: object) -> Fetch:
        fetch, found, self._found = fetched(batch, self.seeded), self._found, []
        for generator, start, earlier, holder in found:
            if state_of(generator) == start.state or any(each.generator == start.generator for each in self.seeded):
                continue
            start.site = start.site or (holder and holder.assignment())
            if start.is_global or generators.has_only_drawn(generator, earlier):
                fetch.inherited.append(start)
            else:
                fetch.seeded.append(replace(start, state=state_of(generator)))
        info: Any = torch.utils.data.get_worker_info()
        return fetch._replace(rows=_rows(batch)) if isinstance(info.dataset, IterableDataset) else fetch

    def put(self, item: tuple[Any, Any]) -> None:
        index, batch = item
        if type(index) is not int:  # a persistent worker begins another epoch
            self._count = 0
        elif self._count < FIRST and not type(batch).__module__.startswith(_NO_BATCH):
            with torch._C.DisableTorchFunction():
                report = self._guard(self._report)(batch) or self._failure
            index, self._count = _Envelope(self._loader, (self._worker, self._count), report, index), self._count + 1
        self.seeded.clear()
        self._queue.put((index, batch))


def _work(loop: Callable[..., None], loader: int, *args: Any) -> None:
    call = inspect.signature(loop).bind(*args)
    reporting = _Reporting(loader, call.arguments)
    call.arguments.update(data_queue=reporting, init_fn=reporting.init)
    seeds.collect(reporting.seeded)
    loop(*call.args)


class Work(partial[None]):
    """What a worker runs in place of `loop`."""

    def __new__(cls, loop: Callable[..., None], loader: int) -> Work:
        if missing := {"worker_id", "data_queue", "init_fn", "collate_fn"} - inspect.signature(loop).parameters.keys():
            raise LookupError(f"a DataLoader's worker has no {', '.join(sorted(missing))}")
        return super().__new__(cls, _work, loop, loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """The loop comes first, as a spawned Python may have this package only once it has imported torch."""
        return operator.getitem, ((self.args[0], partial(_work, *self.args)), 1)
