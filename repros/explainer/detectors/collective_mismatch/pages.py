"""What a rank posts of its collectives, and what two ranks' pages show. Pure functions of JSON."""

from __future__ import annotations

import graphlib
import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from repros.watch.api import Site

Shares = int | list[int] | None  # bytes: the same for every rank, or for each
MESSAGES = "send", "recv"
_OPTIONAL = (*MESSAGES, "new_group")  # left unmatched, these do no harm unless the rank waits for them


class Call(NamedTuple):
    number: int  # among its group's collectives
    name: str
    terms: str  # its size and its root
    sent: Shares
    expected: Shares
    tags: int  # of a send or a receive: the same on both sides while they take tags in the same order
    line: str  # as `text_of` gives it
    step: int


class Page(TypedDict):
    state: str  # running, left, failed or unwatched
    starts: dict[str, int] | None  # in a late block: where each group's numbers begin, by torch's own count
    any_source: list[str]  # the groups in which it has received from whichever rank sent
    calls: dict[str, list[Any]]  # each group's latest
    waits_in: str | None  # the group whose latest collective holds up its thread
    line: str  # where it is, if it has been quiet for a while, or where it left
    ranks: dict[str, Sequence[int]]  # of the groups that it waits in or is stuck after
    stuck_after: list[Any]  # if it has stalled in one call: each group and number that may not have run, in order


class Clash(NamedTuple):
    group: str
    number: int
    sizes: tuple[int, int, int, int] | None = None  # the sender, its bytes, the receiver, and the bytes that it expects


def text_of(site: Site | None) -> str:
    """Text is quicker to post and to compare than nested lists."""
    return json.dumps([site.file, site.line, site.inside, site.callers or ()]) if site and site.file else ""


def site_of(text: str) -> Site | None:
    if not text:
        return None
    file, line, inside, callers = json.loads(text)
    return Site(file, line, None, inside and tuple(inside), tuple(map(tuple, callers)))


def calls(page: Page, group: str) -> list[Call]:
    return [Call(*each) for each in page["calls"].get(group, ())]


def count(page: Page, group: str) -> int:
    return calls(page, group)[-1].number + 1 if page["calls"].get(group) else 0


def call(page: Page, group: str, number: int) -> Call | None:
    return next((each for each in calls(page, group) if each.number == number), None)


def are_aligned(group: str, *pages: Page) -> bool:
    """Whether a number means the same call on each. Torch's own count takes in sends, which not every rank makes."""
    if ":" in group and any(group.rpartition(":")[0] in each["any_source"] for each in pages):
        return False
    starts = {-1 if each["starts"] is None else each["starts"].get(group) for each in pages}
    return len(starts) == 1 and None not in starts


def pairs(ours: Page, theirs: Page, group: str) -> list[tuple[Call, Call]]:
    """The calls that meet. If the numbers may be offset, it takes two ranks that are both stuck."""
    both_wait = ours["waits_in"] == theirs["waits_in"] == group and count(ours, group) == count(theirs, group)
    own = calls(ours, group) if are_aligned(group, ours, theirs) else calls(ours, group)[-1:] if both_wait else []
    by_number = {each.number: each for each in calls(theirs, group)}
    return [(each, by_number[each.number]) for each in own if each.number in by_number]


def _share(shares: Shares, position: int) -> int | None:
    return shares[position] if isinstance(shares, list) else shares


def _sizes(calls: Mapping[int, Call], ranks: Sequence[int]) -> tuple[int, int, int, int] | None:
    """Of two ranks' calls, the first share on which they disagree."""
    for sender, receiver in itertools.permutations(sorted(calls)):
        sent = _share(calls[sender].sent, ranks.index(receiver))
        expected = _share(calls[receiver].expected, ranks.index(sender))
        if sent is not None and expected is not None and sent != expected:
            return sender, sent, receiver, expected
    return None


def clash(by_rank: Mapping[int, Page], group: str, ranks: Sequence[int]) -> Clash | None:
    """Of two ranks."""
    (rank, ours), (peer, theirs) = by_rank.items()
    for own, other in pairs(ours, theirs, group):
        if own.name not in MESSAGES and (own.name, own.terms) != (other.name, other.terms):
            return Clash(group, own.number)
        if own.tags == other.tags and (sizes := _sizes({rank: own, peer: other}, ranks)):
            return Clash(group, own.number, sizes)
        is_last = own.number + 1 == count(ours, group) == count(theirs, group)
        if own.tags != other.tags and is_last and ours["waits_in"] == theirs["waits_in"] == group:
            return Clash(group, own.number)
    if (made := call(ours, group, 0)) and made.name == "new_group" and not count(theirs, group):
        for name in theirs["calls"]:  # it may have made this group where we made another
            here, there = call(ours, name, 0), call(theirs, name, 0)
            if here and there and here.name == "new_group" and here.terms != there.terms == made.terms:
                return Clash(name, 0)
    for gone, left in ((ours, theirs), (theirs, ours)) if are_aligned(group, ours, theirs) else ():
        if gone["state"] == "left" and count(gone, group) < count(left, group):
            is_held_up = left["waits_in"] == group or left["state"] == "failed"
            if is_held_up or calls(left, group)[-1].name not in _OPTIONAL:
                return Clash(group, count(gone, group))
    return None


def swap(ours: Page, theirs: Page, group: str) -> Clash | None:
    """Two collectives that are alike, which the ranks issue from the same two places, but in opposite orders."""
    for (first, their_first), (second, their_second) in itertools.pairwise(pairs(ours, theirs, group)):
        is_crossed = first.line == their_second.line != second.line == their_first.line
        if is_crossed and first.name.startswith("all_") and first.step == second.step:
            return Clash(group, first.number)
    return None


def deadlock(by_rank: Mapping[int, Page]) -> list[int]:
    """A circle of ranks, each of which waits in a call that the next has not come to."""
    waiting = {rank: (page, group) for rank, page in by_rank.items() if (group := page["waits_in"])}
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for rank, (page, group) in waiting.items():
        for peer in waiting.keys() & page["ranks"].get(group, ()):
            if are_aligned(group, page, by_rank[peer]) and count(by_rank[peer], group) < count(page, group):
                order.add(peer, rank)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        return list(error.args[1][1:])
    return []


def _are_in_step(by_rank: Mapping[int, Page], group: str) -> bool:
    members = [page for page in by_rank.values() if page["calls"].get(group)]
    return are_aligned(group, *members) or len({count(page, group) for page in members}) == 1


def crossing(by_rank: Mapping[int, Page]) -> dict[int, list[tuple[str, Call]]]:
    """Stuck ranks whose orders cannot all be kept, each with its groups and collectives in that circle.

    A device runs its queue in order, so each collective there waits for the one before.
    """
    stuck = {rank: page for rank, page in by_rank.items() if page["stuck_after"]}
    aligned = {group for page in stuck.values() for group in page["calls"] if _are_in_step(stuck, group)}
    queues = {rank: [tuple(each) for each in page["stuck_after"] if each[0] in aligned] for rank, page in stuck.items()}
    order: graphlib.TopologicalSorter[tuple[Any, ...]] = graphlib.TopologicalSorter()
    for queue in queues.values():
        for earlier, later in itertools.pairwise(queue):
            order.add(later, earlier)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        times = Counter(each for queue in queues.values() for each in queue)
        circle = {each for each in error.args[1] if times[each] > 1}
        own = {
            rank: [(each[0], found) for each in queue if each in circle and (found := call(stuck[rank], *each))]
            for rank, queue in queues.items()
        }
        return {rank: each for rank, each in own.items() if len(each) > 1}
    return {}
