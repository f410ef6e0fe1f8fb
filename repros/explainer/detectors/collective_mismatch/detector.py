"""Post each collective before it is issued, and look at the neighbours' pages then and whenever things go quiet.

Of two ranks, the later always sees the earlier's, so a mismatch is told even if the backend then aborts. PyTorch's
Flight Recorder keeps such a list too, but not for gloo in old releases, with no line of the user's for what DDP issues
from a device's thread, and it compares nothing while the job runs.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial

from repros.explainer.detectors.collective_mismatch import pages, wording
from repros.explainer.detectors.collective_mismatch.ledger import BUSY, QUIET, Ledger
from repros.explainer.detectors.collective_mismatch.pages import MESSAGES, Call, Clash, Page
from repros.explainer.detectors.collective_mismatch.queue import Queue
from repros.explainer.reporter import Reporter, stall_seconds
from repros.watch.api import Site, Watch, events, groups, line_of_thread

_QUIET_SECONDS = 1.0
_MOST_IN_A_CIRCLE = 256  # ranks whose pages are read, in search of one


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._rank: _Rank | None = None
        watch.on(events.WorldStart, self._world_start)
        watch.on(events.Collective, lambda event: self._rank.issue(event) if self._rank else None)
        watch.on(events.Waited, lambda _: self._rank.queue.waited() if self._rank else None)
        watch.on(events.StepEnd, lambda _: self._rank.queue.step_ended(watch) if self._rank else None)
        watch.on(events.WorldEnd, lambda event: self._leave("failed" if event.failed else "left"))
        watch.on(events.Closed, self._closed)

    def _world_start(self, world: events.WorldStart) -> None:
        if world.size > 1 and self._rank is None:
            self._rank = _Rank(self._watch, world)

    def _closed(self, event: events.Closed) -> None:
        if event.is_last:
            self._leave("failed" if event.has_failed else "unwatched")

    def _leave(self, state: str) -> None:
        rank, self._rank = self._rank, None
        if rank:
            rank.leave(state)


class _Rank:
    """This one, for as long as its world lasts."""

    def __init__(self, watch: Watch, world: events.WorldStart) -> None:
        self._watch, self._world, self._lock = watch, world, threading.RLock()
        self._ledger, self.queue = Ledger(world), Queue(QUIET)
        self._last: tuple[str, int, int | None] | None = None  # its group, its thread, and the backward that it was in
        self._quiet_since = self._posted_at = time.monotonic()
        self._is_told = self._has_left = False
        with self._lock:
            self._exchange = watch.exchange("collectives", world, self._each_turn)
            self._post(BUSY)

    def _post(
        self,
        most: int,
        state: str = "running",
        line: Site | None = None,
        waits_in: str | None = None,
        stuck_after: Sequence[tuple[str, int]] = (),
    ) -> None:
        ledger, held_up = self._ledger, {waits_in, *(name for name, _ in stuck_after)}
        self._page = Page(
            state=state,
            starts=None if self._world.is_new else ledger.starts,
            any_source=ledger.any_source,
            calls=ledger.latest(most),
            waits_in=waits_in,
            line=pages.text_of(line),
            ranks={name: ledger.ranks[name] for name in held_up if name in ledger.ranks},
            stuck_after=list(stuck_after),
        )
        self._exchange.post(self._page)

    def _can_count(self, collective: events.Collective) -> bool:
        group, is_message = collective.group, collective.name in MESSAGES
        if is_message and collective.peer is None:
            self._watch.note(wording.ANY_SOURCE)
            if group.name not in self._ledger.any_source:
                self._ledger.any_source.append(group.name)
                self._post(BUSY)
        elif self._world.is_new:
            return not is_message or group.ranks[collective.peer or 0] != self._world.rank
        elif is_message or group.issued is None:
            self._watch.note(wording.LATE.format(collective.name))
        else:
            return True
        return False

    def issue(self, collective: events.Collective) -> None:
        watch, is_message = self._watch, collective.name in MESSAGES
        if not self._exchange.is_open or (len(collective.group.ranks) < 2 and collective.name != "new_group"):
            return
        with self._lock:
            self._quiet_since, self._last = time.monotonic(), None
            if not self._can_count(collective):
                return
            make = partial(Call, line=pages.text_of(watch.here()), step=Reporter(watch).step)
            name, call = self._ledger.add(collective, make)
            self._post(BUSY)
            if name not in self._ledger.ranks:
                return
            if not is_message:  # a batch of them runs in any order
                self.queue.add(call.number, collective)
            self._last = name, threading.get_ident(), id(watch.backward) if watch.backward and not is_message else None
            self._check([name])

    def _peers(self, name: str) -> set[int]:
        """Where each pair of ranks has a size of its own, the neighbours are not enough."""
        ranks, latest = self._ledger.ranks[name], self._page["calls"].get(name)
        call = latest[-1] if latest else None
        is_uneven = call and (isinstance(call.sent, list) or isinstance(call.expected, list))
        if is_uneven or (call and call.name == "all_to_all"):
            if (everyone := self._exchange.all_near(ranks)) is not None:
                return everyone
            if is_uneven:
                self._watch.note(wording.TOO_MANY.format(len(ranks)))
        return self._exchange.neighbours(ranks)

    def _check(self, names: Iterable[str]) -> None:
        for name in names:
            for rank in self._peers(name):
                if self._is_told or not (theirs := self._exchange.read(rank)):
                    continue
                both = {self._world.rank: self._page, rank: theirs}
                if clash := pages.clash(both, name, self._ledger.ranks[name]):
                    finding = wording.of_clash(clash, self._pages(name), self._world.name)
                    self._is_told = not finding.is_warning
                    if self._is_told or Reporter(self._watch).is_new(Clash, finding.meeting):
                        Reporter(self._watch).report(finding)
                elif ":" in name:
                    if any(own.tags != other.tags for own, other in pages.pairs(self._page, theirs, name)):
                        self._watch.note(wording.TAGS)
                elif (clash := pages.swap(self._page, theirs, name)) and Reporter(self._watch).is_new(Clash, name):
                    Reporter(self._watch).report(wording.of_swap(clash, both, self._world.name))

    def _pages(self, name: str) -> dict[int, Page]:
        others = {rank: self._exchange.read(rank) for rank in self._ledger.ranks[name] if rank != self._world.rank}
        return {self._world.rank: self._page} | {rank: each for rank, each in others.items() if each}

    def _each_turn(self) -> None:
        with self._lock:
            now, stall = time.monotonic(), stall_seconds(self._watch)
            quiet = now - self._quiet_since
            if self._has_left or not stall or quiet < min(_QUIET_SECONDS, stall / 2):
                return
            stuck_after = self.queue.stuck_after(stall)
            is_outdated = self._posted_at <= self._quiet_since or stuck_after != self._page["stuck_after"]
            if is_outdated or now - self._posted_at > min(quiet / 2, stall / 4):
                self._posted_at = now
                self._learn_groups()
                line, waits_in = self._line_and_group()
                self._post(
                    QUIET, "running", line, waits_in or (stuck_after[-1][0] if stuck_after else None), stuck_after
                )
            self._check(list(self._ledger.ranks))
            if self._page["waits_in"] and not self._is_told:
                self._check_circles(stall)
            if quiet > stall:
                self._check_stall(quiet)

    def _held_up(self) -> dict[int, Page]:
        """The pages of the ranks that this one may wait for, and of those that they may wait for in turn."""
        found, pending = {self._world.rank: self._page}, [self._world.rank]
        while pending and len(found) < _MOST_IN_A_CIRCLE:
            for ranks in found[rank := pending.pop(0)]["ranks"].values():
                at = ranks.index(rank)
                for peer in {ranks[at - 1], ranks[(at + 1) % len(ranks)]} - found.keys():
                    if page := self._exchange.read(peer):
                        found[peer] = page
                        pending.append(peer)
        return found

    def _check_circles(self, stall: float) -> None:
        by_rank = self._held_up()
        if circle := pages.deadlock(by_rank):
            finding = wording.of_deadlock({rank: by_rank[rank] for rank in circle}, self._world.name)
        elif self._page["stuck_after"] and (crossed := pages.crossing(by_rank)):
            finding = wording.of_crossing(crossed, self._world.name, stall)
        else:
            return
        self._is_told = True
        Reporter(self._watch).report(finding)

    def _learn_groups(self) -> None:
        """The others may wait in one that this rank has never used."""
        for group in groups():
            if len(group.ranks) > 1:
                self._ledger.learn(group)

    def _line_and_group(self) -> tuple[Site | None, str | None]:
        """The job's line, and the group in whose collective it waits."""
        line, _ = line_of_thread(threading.main_thread().ident)
        if self._last is None:
            return line, None
        group, thread, backward = self._last
        is_in_its_backward = any(id(start) == backward for start in self._watch.running_backwards)
        return line, group if is_in_its_backward or line_of_thread(thread)[1] else None

    def _others(self) -> list[tuple[str, int, Page]]:
        """Each group that this rank has used, with each neighbour there and its page."""
        used = [(name, ranks) for name, ranks in self._ledger.ranks.items() if self._ledger.calls[name]]
        peers = [(name, rank) for name, ranks in used for rank in self._exchange.neighbours(ranks)]
        by_rank = {rank: self._exchange.read(rank) for rank in {rank for _, rank in peers}}
        return [(name, rank, by_rank[rank]) for name, rank in peers if by_rank[rank]]

    def _check_stall(self, waited: float) -> None:
        for name, _, theirs in self._others():
            if self._is_told or theirs["state"] == "failed" or name.rpartition(":")[0] in theirs["any_source"]:
                continue
            number = max(pages.count(theirs, name), self._ledger.calls[name][0].number)
            if not (call := pages.call(self._page, name, number)):
                continue
            if theirs["state"] == "unwatched":
                self._watch.note(wording.OTHER_SPAN)
            elif Reporter(self._watch).is_new(Call, call.line):
                finding = wording.of_stall(Clash(name, number), self._pages(name), self._world.name, waited)
                Reporter(self._watch).report(finding)

    def leave(self, state: str) -> None:
        if not (exchange := self._exchange).is_open:  # a fork may have inherited the lock, held
            return
        with self._lock:
            self._learn_groups()
            self._post(QUIET, state, self._watch.here())
            self._has_left = True
        used = [ranks for name, ranks in self._ledger.ranks.items() if self._ledger.calls[name]]
        far = exchange.far(set().union(*map(exchange.neighbours, used)))
        exchange.wait_for(far, lambda page: page["state"] != "running")
        self._check(list(self._ledger.ranks))
        waited = time.monotonic() - self._quiet_since
        if state == "failed" and waited > 2 * _QUIET_SECONDS:  # it may have timed out
            self._check_stall(waited)
        for name, rank, theirs in self._others() if not self._is_told else ():
            is_behind = pages.count(theirs, name) < pages.count(self._page, name)
            is_offset = ":" not in name and not pages.are_aligned(name, self._page, theirs)
            if theirs["state"] in ("left", "unwatched") and (is_offset or (is_behind and theirs["state"] != "left")):
                self._watch.note(wording.OTHER_SPAN)
            elif is_behind and rank in far and exchange.is_cut_off and theirs["state"] == "running":
                self._watch.note(wording.CUT_OFF.format(rank))
        for rank in exchange.never_found(used):
            self._watch.note(wording.UNWATCHED.format(rank))
        exchange.close()
