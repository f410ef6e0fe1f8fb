"""What is said of ranks that do not meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repros.base.places import Place
from repros.base.text import listed
from repros.explainer.detectors.collective_mismatch import pages, parting
from repros.explainer.detectors.collective_mismatch.pages import MESSAGES, Call, Clash, Page
from repros.explainer.findings import Finding
from repros.watch.api import Site, place

_SAME_WAY = (
    "Every rank must issue the same collectives in the same order, and DDP's forward and backward issue their own. "
    "Look for a branch, `continue`, `break` or loop length that differs between ranks, and have the ranks agree on it "
    "first, by an all_reduce. Join does that for uneven inputs, if DDP's are the loop's only collectives. A longer "
    "timeout will not help."
)
_SAME_SIZE = (
    "Have the ranks agree on the sizes first: pad to the largest, which an all_reduce with ReduceOp.MAX gives, or send "
    "each rank the sizes that it is to expect."
)
_SAME_GROUPS = (
    "Call new_group on every rank, also on those outside the group, with the same arguments and in the same order."
)
_PAIRED = "Give each send a receive with the same tag. Where two ranks send to each other, use batch_isend_irecv."
_SAME_ORDER = "Use the process groups in the same order on every rank. A longer timeout will not help."
_SAME_ARGUMENTS = "Pass the same size, dtype, root and operation on every rank."
_FORKS = " Their paths can part at each branch or loop that is listed."
_SLOW = "If the other is only slow, raise --stall. If not, look at its line."
UNWATCHED = "Rank {} was not watched at the same time, so its collectives were not compared."
OTHER_SPAN = "The ranks' blocks do not begin and end at the same collectives, so not all of those were compared."
LATE = "The block began after init_process_group, so the ranks' calls of {} were not compared. Begin it earlier."
ANY_SOURCE = "A receive named no source, so sends and receives in its group were not compared."
TAGS = "Messages were received in another order of tags than they were sent in, so their sizes were not compared."
TOO_MANY = "In an uneven collective of {} ranks, only neighbouring ranks' sizes were compared."
CUT_OFF = "The job's store closed before rank {} was last heard from, so the last collectives were not compared."
_Doing = tuple[str, str | None, str]  # a rank's line, its collective, and the words for that


@dataclass(frozen=True, kw_only=True)
class CollectiveMismatch(Finding):
    kind = "collective-mismatch"
    headline = "the ranks do not meet in a collective"
    may_hang = True

    ranks: list[int]
    meeting: str  # which collective it was to be

    def identity(self) -> tuple[object, ...]:
        return self.kind, self.meeting


def _doing(page: Page, clash: Clash) -> _Doing:
    if call := pages.call(page, clash.group, clash.number):
        return call.line, call.name, f"issued {call.name} {call.terms}".rstrip() + f" in its step {call.step}"
    return page["line"], None, "ended without it" if page["state"] == "left" else "had not come to it"


def _place(line: str, op: str | None) -> Place | None:
    return place(pages.site_of(line), op)


def _frames(line: str) -> list[parting.Line]:
    return [(site.file, site.line), *(site.callers or ())] if (site := pages.site_of(line)) else []


def _told(doings: Mapping[int, _Doing]) -> tuple[list[tuple[str, Place | None]], str]:
    """The places and the account. Ranks that did the same are told together."""
    together = defaultdict(list)
    for rank, (line, name, words) in sorted(doings.items()):
        together[line, name, words].append(rank)
    at, accounts = [], []
    for (line, name, words), ranks in together.items():
        who = f"rank{'s' if len(ranks) > 1 else ''} {listed(ranks)}"
        at.append((who, _place(line, name)))
        accounts.append(f"{who} {words}")
    return at, "; ".join(accounts)


def of_crossing(by_rank: Mapping[int, Sequence[tuple[str, Call]]], meeting: str, waited: float) -> CollectiveMismatch:
    doings = {
        rank: (first.line, first.name, f"issued {first.name} in group {group} ahead of {last.name} in group {other}")
        for rank, ((group, first), *_, (other, last)) in by_rank.items()
    }
    at, account = _told(doings)
    return CollectiveMismatch(
        silent=True,
        at=at,
        ranks=sorted(by_rank),
        meeting=meeting,
        cause=f"The ranks used their process groups in opposite orders, and have not moved for {waited:.0f} seconds: "
        f"{account}. NCCL's calls return once they are queued, so the job hangs at a later line.",
        advice=_SAME_ORDER,
    )


def _advice(doings: Mapping[int, _Doing], otherwise: str) -> str:
    names = {name for _, name, _ in doings.values() if name}
    return _SAME_GROUPS if "new_group" in names else _PAIRED if names <= {*MESSAGES} else otherwise


def _forks(paths: Sequence[parting.Path]) -> list[tuple[str, Place | None]]:
    other = next((each for each in paths if each.now != paths[0].now), None)
    forks = parting.forks(paths[0], other) if other else []
    lines = [
        (role, each.file, line)
        for each in forks
        for role, line in zip(("branch", "exit", "loop"), each[1:], strict=True)
    ]
    return [(role, place(Site(file, line))) for role, file, line in dict.fromkeys(lines) if line]


def _path(page: Page, clash: Clash) -> parting.Path:
    call, before = (pages.call(page, clash.group, clash.number - back) for back in (0, 1))
    return parting.Path(
        _frames(call.line if call else page["line"]), _frames(before.line if before else ""), bool(call)
    )


def of_clash(clash: Clash, by_rank: Mapping[int, Page], world: str) -> CollectiveMismatch:
    """A world has only one first mismatch, whichever group a rank sees it in."""
    doings = {rank: _doing(page, clash) for rank, page in by_rank.items()}
    if clash.sizes:
        return _of_sizes(clash.sizes, doings, world)
    at, account = _told(doings)
    known = [rank for rank, page in sorted(by_rank.items()) if doings[rank][1] or page["state"] == "left"]
    forks = _forks([_path(by_rank[rank], clash) for rank in known])
    is_by_size = len({doings[rank][:2] for rank in known}) == 1  # it is one call, with other arguments
    return CollectiveMismatch(
        silent=True,
        at=at + forks,
        ranks=sorted(by_rank),
        meeting=world,
        cause=f"At the first collective that differs, {account}.{_FORKS if forks else ''}",
        advice=_advice(doings, f"{_SAME_ARGUMENTS} {_SAME_SIZE}" if is_by_size else _SAME_WAY),
        case=None if is_by_size else "rank-skips-batch",
    )


def _of_sizes(sizes: tuple[int, int, int, int], doings: Mapping[int, _Doing], world: str) -> CollectiveMismatch:
    """Gloo lets a message fill only a part of its buffer, which a job may count on."""
    sender, sent, receiver, expected = sizes
    line, name, _ = doings[sender]
    is_warning = name == "send" and sent < expected
    at = [(f"rank {rank}", _place(*doings[rank][:2])) for rank in sorted((sender, receiver))]
    return CollectiveMismatch(
        silent=True,
        is_warning=is_warning,
        at=at,
        ranks=sorted((sender, receiver)),
        meeting=f"{world}/{line}" if is_warning else world,
        cause=f"In this {name}, rank {sender} sends {sent} bytes to rank {receiver}, which expects {expected}. The "
        "backend may abort or hang, or leave a part of the buffer unfilled.",
        advice=_SAME_SIZE,
    )


def of_swap(clash: Clash, by_rank: Mapping[int, Page], world: str) -> CollectiveMismatch:
    at, _ = _told({rank: _doing(page, clash) for rank, page in by_rank.items()})
    return CollectiveMismatch(
        silent=True,
        is_warning=True,
        at=at,
        ranks=sorted(by_rank),
        meeting=f"{world}/{clash.group}",
        cause="The ranks issue these two collectives in opposite orders. They are alike, so their data get mixed.",
        advice="Unless that is meant, issue them in the same order on every rank.",
    )


def of_deadlock(by_rank: Mapping[int, Page], world: str) -> CollectiveMismatch:
    calls = {rank: pages.calls(page, page["waits_in"] or "")[-1] for rank, page in by_rank.items()}
    doings: dict[int, _Doing] = {}
    for rank, call in calls.items():
        where = call.terms if call.name in (*MESSAGES, "new_group") else f"in group {by_rank[rank]['waits_in']}"
        doings[rank] = call.line, call.name, f"waits in {call.name} {where}"
    at, account = _told(doings)
    forks = _forks([parting.Path(_frames(call.line), [], True) for _, call in sorted(calls.items())])
    return CollectiveMismatch(
        silent=True,
        at=at + forks,
        ranks=sorted(by_rank),
        meeting=world,
        cause=f"Each waits for a rank that waits in another process group, or in another send or receive: {account}."
        f"{_FORKS if forks else ''}",
        advice=_advice(doings, _SAME_ORDER),
    )


def of_stall(clash: Clash, by_rank: Mapping[int, Page], world: str, waited: float) -> CollectiveMismatch:
    doings = {rank: _doing(page, clash) for rank, page in by_rank.items()}
    at, account = _told(doings)
    return CollectiveMismatch(
        silent=True,
        is_warning=True,
        at=at,
        ranks=sorted(by_rank),
        meeting=f"{world}/{clash.group}/{clash.number}",
        cause=f"After {waited:.0f} seconds, {account}.",
        advice=f"{_SLOW} {_advice(doings, _SAME_WAY)}",
    )
