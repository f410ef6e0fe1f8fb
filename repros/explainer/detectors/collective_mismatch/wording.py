"""What is said of ranks that do not meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repros.base.text import listed
from repros.explainer.detectors.collective_mismatch import pages
from repros.explainer.detectors.collective_mismatch.pages import Call, Clash, Page
from repros.explainer.findings import Finding, Place
from repros.explainer.places import place
from repros.watch.api import Site

_SAME_WAY = (
    "Every rank must issue the same collectives in the same order, and DDP's forward and backward issue their own. "
    "Look above these lines for a branch, `continue`, `break` or loop length that differs between ranks. Have the "
    "ranks agree on it first, by an all_reduce, or use Join for uneven inputs. A longer timeout will not help."
)
_SLOW = "If the other is only slow, raise --stall. If not, look at its line."
_Doing = tuple[pages.Line | None, str | None, str]  # a rank's line, its collective, and the words for that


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
    call = pages.call(page, clash.group, clash.number)
    if call is None and (elsewhere := page["waits_in"]) and elsewhere != clash.group:
        call = pages.calls(page, elsewhere)[-1]
        return call.line, call.name, f"waited in {call.name} in another process group"
    if call is not None:
        return call.line, call.name, f"issued {call.name} {call.terms}".rstrip() + f" in its step {call.step}"
    return page["line"], None, "ended without it" if page["state"] == "left" else "had not come to it"


def _told(doings: Mapping[int, _Doing]) -> tuple[list[tuple[str, Place | None]], str]:
    """The places and the account. Ranks that did the same are told together."""
    together = defaultdict(list)
    for rank, (line, name, words) in sorted(doings.items()):
        together[line and Site(line[0], line[1], None, tuple(line[2:]) or None), name, words].append(rank)
    at, accounts = [], []
    for (site, name, words), ranks in together.items():
        who = f"rank{'s' if len(ranks) > 1 else ''} {listed(ranks)}"
        at.append((who, place(site or None, name)))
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
        advice="Use the process groups in the same order on every rank. A longer timeout will not help.",
    )


def finding(clash: Clash, by_rank: Mapping[int, Page], meeting: str, waited: float | None = None) -> CollectiveMismatch:
    """With `waited`, it is a stall, which may end."""
    at, account = _told({rank: _doing(page, clash) for rank, page in by_rank.items()})
    opening = f"After {waited:.0f} seconds" if waited else "At the first collective that differs"
    return CollectiveMismatch(
        silent=True,
        is_warning=waited is not None,
        at=at,
        ranks=sorted(by_rank),
        meeting=meeting,
        cause=f"{opening}, {account}.",
        advice=f"{_SLOW} {_SAME_WAY}" if waited else _SAME_WAY,
        case=None if waited else "rank-skips-batch",
    )
