"""What is said of ranks that do not meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from repros.explainer.detectors.collective_mismatch import pages
from repros.explainer.detectors.collective_mismatch.pages import Clash, Page
from repros.explainer.findings import Finding
from repros.explainer.runtime import names
from repros.explainer.runtime.sites import Site

_SAME_WAY = (
    "Every rank must issue the same collectives in the same order, and DDP's forward and backward issue their own. "
    "Look above these lines for a branch, `continue`, `break` or loop length that differs between ranks. Have the "
    "ranks agree on it first, by an all_reduce, or use Join for uneven inputs. A longer timeout will not help."
)
_SLOW = "If the other is only slow, raise --stall. If not, look at its line."


@dataclass(frozen=True, kw_only=True)
class CollectiveMismatch(Finding):
    kind = "collective-mismatch"
    headline = "the ranks do not meet in a collective"

    ranks: list[int]
    meeting: str  # which collective it was to be

    def identity(self) -> tuple[object, ...]:
        return self.kind, self.meeting


def _doing(page: Page, clash: Clash) -> tuple[pages.Line | None, str | None, str]:
    """Its line, its collective, and the words for that."""
    call = pages.call(page, clash.group, clash.number)
    if call is None and (elsewhere := page["waits_in"]) and elsewhere != clash.group:
        call = pages.calls(page, elsewhere)[-1]
        return call.line, call.name, f"waited in {call.name} in another process group"
    if call is not None:
        return call.line, call.name, f"issued {call.name} {call.terms}".rstrip() + f" in its step {call.step}"
    return page["line"], None, "ended without it" if page["state"] == "left" else "had not come to it"


def finding(clash: Clash, by_rank: Mapping[int, Page], meeting: str, waited: float | None = None) -> CollectiveMismatch:
    """With `waited`, it is a stall, which may end."""
    together = defaultdict(list)
    for rank, page in sorted(by_rank.items()):
        line, name, words = _doing(page, clash)
        together[line and Site(line[0], line[1], None, tuple(line[2:]) or None), name, words].append(rank)
    at, accounts = [], []
    for (site, name, words), ranks in together.items():
        who = f"rank{'s' if len(ranks) > 1 else ''} {names.listed(list(map(str, ranks)))}"
        at.append((who, names.place(site or None, name)))
        accounts.append(f"{who} {words}")
    opening = f"After {waited:.0f} seconds" if waited else "At the first collective that differs"
    return CollectiveMismatch(
        silent=True,
        is_warning=waited is not None,
        at=at,
        ranks=sorted(by_rank),
        meeting=meeting,
        cause=f"{opening}, {'; '.join(accounts)}.",
        advice=f"{_SLOW} {_SAME_WAY}" if waited else _SAME_WAY,
        case=None if waited else "rank-skips-batch",
    )
