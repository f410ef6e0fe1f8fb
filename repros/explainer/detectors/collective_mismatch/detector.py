"""Post each collective before it is issued, and look at the neighbours' pages then and whenever things go quiet.

Of two ranks, the later always sees the earlier's, so a mismatch is told even if the backend then aborts. PyTorch's
Flight Recorder keeps such a list too, but not for gloo in old releases, with no line of the user's for what DDP issues
from a device's thread, and it compares nothing while the job runs.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence

from repros.explainer.detectors.collective_mismatch import pages, wording
from repros.explainer.detectors.collective_mismatch.pages import Call, Clash, Page
from repros.explainer.detectors.collective_mismatch.queue import Queue
from repros.explainer.reporter import Reporter, stall_seconds
from repros.watch.api import RankExchange, Site, Watch, events, groups, line_of_thread

_BUSY, _QUIET = 4, 512  # how many of a group's collectives are posted. On a GPU, a rank may be far ahead of its stream
_QUIET_SECONDS = 1.0
_SIZED = ("all_reduce", "reduce", "broadcast", "all_gather")  # the others may be uneven
_UNWATCHED = "Rank {} was not watched at the same time, so its collectives were not compared."


def _size(collective: events.Collective) -> str:
    if collective.name not in _SIZED or not collective.tensors:
        return ""
    size = f"{sum(each.numel() * each.element_size() for each in collective.tensors)} bytes"
    is_arithmetic = collective.name.endswith("reduce")
    return f"{size} of {str(collective.tensors[0].dtype).removeprefix('torch.')}" if is_arithmetic else size


def _terms(collective: events.Collective) -> str:
    """What the ranks must agree in, besides the name."""
    size, root = _size(collective), collective.root
    terms = [f"of {size}" if size else "", "" if root is None else f"with root {root}"]
    return " ".join(filter(None, terms))


def _line(site: Site | None) -> pages.Line | None:
    return [site.file, site.line, *(site.inside or ())] if site and site.file else None


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._lock = watch, threading.RLock()
        self._exchange: RankExchange | None = None
        self._begin()
        watch.on(events.WorldStart, self._world_start)
        watch.on(events.Collective, self._collective)
        watch.on(events.Waited, lambda _: self._queue.waited())
        watch.on(events.StepEnd, lambda _: self._queue.step_ended(watch))
        watch.on(events.WorldEnd, lambda event: self._leave("failed" if event.failed else "left"))
        watch.on(events.Closed, lambda event: self._leave("unwatched") if event.is_last else None)

    def _begin(self) -> None:
        self._calls: dict[str, deque[Call]] = {}
        self._ranks: dict[str, tuple[int, ...]] = {}
        self._page: Page | None = None
        self._last: tuple[str, int, int | None] | None = None  # its group, its thread, and the backward that it was in
        self._quiet_since = self._posted_at = time.monotonic()
        self._queue, self._is_told = Queue(_QUIET), False

    def _world_start(self, world: events.WorldStart) -> None:
        if world.size > 1 and self._exchange is None:
            self._begin()
            self._exchange = self._watch.exchange("collectives", world, self._each_turn)
            self._post(self._exchange, _BUSY)

    def _post(
        self,
        exchange: RankExchange,
        most: int,
        state: str = "running",
        line: Site | None = None,
        waits_in: str | None = None,
        stuck_after: Sequence[tuple[str, int]] = (),
    ) -> Page:
        calls = {
            name: list(itertools.islice(each, max(len(each) - most, 0), None)) for name, each in self._calls.items()
        }
        self._page = Page(
            state=state,
            is_whole=exchange.world.is_new,
            calls=calls,
            waits_in=waits_in,
            line=_line(line),
            stuck_after=list(stuck_after),
        )
        exchange.post(self._page)
        return self._page

    def _collective(self, collective: events.Collective) -> None:
        group, watch = collective.group, self._watch
        with self._lock:
            if (exchange := self._exchange) is None or not exchange.is_open or len(group.ranks) < 2:
                return
            self._quiet_since = time.monotonic()
            if collective.name in ("send", "recv") or (group.issued is None and not exchange.world.is_new):
                self._last = None
                return
            calls = self._calls.setdefault(group.name, deque(maxlen=_QUIET))
            own_count = calls[-1].number + 1 if calls else 0
            number = own_count if exchange.world.is_new else group.issued or 0
            calls.append(Call(number, collective.name, _terms(collective), _line(watch.here()), Reporter(watch).step))
            self._ranks[group.name] = group.ranks
            self._queue.add(number, collective)
            self._last = group.name, threading.get_ident(), id(watch.backward) if watch.backward else None
            self._check(exchange, self._post(exchange, _BUSY), [group.name])

    def _check(self, exchange: RankExchange, page: Page, names: list[str]) -> None:
        for name in names:
            for rank in exchange.neighbours(self._ranks[name]):
                theirs = None if self._is_told else exchange.read(rank)
                if theirs and (clash := pages.clash(page, theirs, name)):
                    self._is_told = True
                    self._tell(exchange, page, clash)

    def _tell(self, exchange: RankExchange, page: Page, clash: Clash, waited: float | None = None) -> None:
        others = {rank: exchange.read(rank) for rank in self._ranks[clash.group] if rank != exchange.world.rank}
        by_rank = {exchange.world.rank: page} | {rank: each for rank, each in others.items() if each}
        # Ranks that have crossed each name another group, and a world has only one first mismatch.
        meeting = f"{exchange.world.name}/{clash.group}/{clash.number}" if waited else exchange.world.name
        Reporter(self._watch).report(wording.finding(clash, by_rank, meeting, waited))

    def _each_turn(self) -> None:
        with self._lock:
            exchange, now = self._exchange, time.monotonic()
            stall = stall_seconds(self._watch)
            quiet = now - self._quiet_since
            if exchange is None or self._page is None or not stall or quiet < min(_QUIET_SECONDS, stall / 2):
                return
            stuck_after = self._queue.stuck_after(stall)
            is_outdated = self._posted_at <= self._quiet_since or stuck_after != self._page["stuck_after"]
            if is_outdated or now - self._posted_at > min(quiet / 2, stall / 4):
                self._posted_at = now
                self._learn_groups()
                line, waits_in = self._line_and_group()
                waits_in = waits_in or (stuck_after[-1][0] if stuck_after else None)
                self._post(exchange, _QUIET, "running", line, waits_in, stuck_after)
            self._check(exchange, self._page, list(self._calls))
            if stuck_after and not self._is_told:
                self._check_order(exchange, self._page, stall)
            if quiet > stall:
                self._check_stall(exchange, self._page, quiet)

    def _check_order(self, exchange: RankExchange, page: Page, waited: float) -> None:
        near = {rank: exchange.read(rank) for ranks in self._ranks.values() for rank in exchange.neighbours(ranks)}
        if crossed := pages.crossing({exchange.world.rank: page} | {rank: each for rank, each in near.items() if each}):
            self._is_told = True
            Reporter(self._watch).report(wording.of_crossing(crossed, exchange.world.name, waited))

    def _learn_groups(self) -> None:
        """The others may wait in one that this rank has never used."""
        for group in groups():
            if len(group.ranks) > 1:
                self._ranks[group.name] = group.ranks
                self._calls.setdefault(group.name, deque(maxlen=_QUIET))

    def _line_and_group(self) -> tuple[Site | None, str | None]:
        """The job's line, and the group in whose collective it waits."""
        line, _ = line_of_thread(threading.main_thread().ident)
        if self._last is None:
            return line, None
        group, thread, backward = self._last
        is_in_its_backward = any(id(start) == backward for start in self._watch.running_backwards)
        return line, group if is_in_its_backward or line_of_thread(thread)[1] else None

    def _check_stall(self, exchange: RankExchange, page: Page, waited: float) -> None:
        for name in self._calls:
            for rank in exchange.neighbours(self._ranks[name]):
                theirs = exchange.read(rank)
                if self._is_told or not self._calls[name] or not theirs or theirs["state"] in ("failed", "unwatched"):
                    continue
                number = max(pages.count(theirs, name), self._calls[name][0].number)
                if (call := pages.call(page, name, number)) and Reporter(self._watch).is_new(Call, *call.line or ()):
                    self._tell(exchange, page, Clash(name, number), waited)

    def _leave(self, state: str) -> None:
        if (exchange := self._exchange) is None or not exchange.is_open:  # a fork may have inherited the lock, held
            return
        with self._lock:
            self._learn_groups()
            page = self._post(exchange, _QUIET, state, self._watch.here())
            self._exchange = None
        exchange.sync()
        self._check(exchange, page, list(self._ranks))
        waited = time.monotonic() - self._quiet_since
        if state == "failed" and waited > 2 * _QUIET_SECONDS:  # it may have timed out
            self._check_stall(exchange, page, waited)
        used = [self._ranks[name] for name, calls in self._calls.items() if calls]
        for rank in exchange.never_found(used):
            self._watch.note(_UNWATCHED.format(rank))
        exchange.close()
