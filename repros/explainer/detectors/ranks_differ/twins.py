"""Compare parameters that no DDP model keeps in step with another rank's.

Nothing says which of them are replicas, so the job's own numbers do. *Twins* are equal on both ranks, bit for bit, and
at some time between backward and the update so are their gradients. Shards, experts and local SGD have other gradients.
Twins have *parted* if they differ in the next backward pass, by when a sharded optimizer has sent its results round.
That is told once two passes, or the job's last, have shown more than rounding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from repros.base.text import listed
from repros.explainer.detectors.ranks_differ import checksums
from repros.explainer.detectors.ranks_differ.passes import Line, Pass, Update
from repros.explainer.detectors.ranks_differ.wording import UPDATES, TwinsDiffer
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, place

_ROUNDING = 1e-4  # of a gradient's sum


@dataclass
class Match:
    """One pass on two ranks, the lower rank first, so that both say the same."""

    passes: Sequence[Pass]
    ranks: list[int]
    reporter: Reporter

    def updates(self, key: str) -> list[Update]:
        return [each.updates[key] for each in self.passes]

    def shared_values(self, key: str) -> set[float]:
        """Of the gradient. Zeros are equal anywhere."""
        one, other = ({value for value, _ in each.gradients} for each in self.updates(key))
        return {value for value in one & other if value and math.isfinite(value)}

    def has_equal_gradients(self, key: str) -> bool:
        return bool(self.shared_values(key)) or all({*self.ranks} <= {*each.reduced_with} for each in self.updates(key))

    def has_averaged(self, key: str) -> bool:
        """The gradients differed, until the ranks made them equal."""
        firsts = {each.gradients[0][0] for each in self.updates(key) if each.gradients}
        return len(firsts) == 2 and self.has_equal_gradients(key)

    def cause(self, key: str) -> str:
        """A key of `UPDATES`."""
        one, other = self.updates(key)
        if (one.stepped_at is None) != (other.stepped_at is None):
            return "stepped"
        if one.settings != other.settings:
            return "settings"
        used = [each.gradients[-1][0] if each.gradients else 0 for each in (one, other)]
        return "unknown" if math.isclose(*used, rel_tol=_ROUNDING) else "written"

    def places(self, key: str, why: str) -> list[tuple[str, Line]]:
        updates = self.updates(key)
        steps, line = max((each.scheduled for each in self.passes), key=lambda each: each[0])
        is_scheduled = why == "settings" and any(each.scheduled[0] != steps for each in self.passes)
        writes = [_writes_after(each, self.shared_values(key)) if why == "written" else [] for each in updates]
        lone = [each for own, others in (writes, writes[::-1]) for each in own if each not in others]
        longest = max(writes, key=len) or [None]
        write, last = (lone or longest)[0], longest[-1]
        return [
            ("step", updates[0].stepped_at or updates[1].stepped_at),
            ("write", write),
            ("last write", last if last != write else None),
            ("scheduler", line if is_scheduled else None),
            ("backward", self.passes[0].backward),
        ]


def _writes_after(update: Update, shared: set[float]) -> list[Line]:
    since = max((at for at, (value, _) in enumerate(update.gradients) if value in shared), default=0)
    return [tuple(line) for _, line in update.gradients[since + 1 :] if line]


@dataclass
class Parting:
    match: Match
    why: str
    is_certain: bool = True  # the pass in which they parted was recorded
    passes_apart: int = 0


class Twins:
    """Of this rank and one other."""

    def __init__(self, rank: int, peer: int) -> None:
        self._rank, self._peer = rank, peer
        self._last: Match | None = None
        self._equal: set[str] = set()  # in the last match
        self._twins: set[str] = set()  # in any
        self._local: set[str] = set()  # they came to differ in some sound way
        self._partings: dict[str, Parting] = {}
        self.unaveraged: list[str] = []  # the first that parted by gradients of their own, while others' were averaged

    def advance(self, ours: Iterable[tuple[Pass, Reporter]], page: Sequence[dict[str, Any]]) -> None:
        theirs = {each["number"]: each for each in page}
        for own, reporter in ours:
            is_new = self._last is None or own.number > self._last.passes[0].number
            other = theirs.get(own.number) if is_new else None
            if other and other["collectives"].get(str(self._rank), -1) == own.collectives.get(str(self._peer)):
                both = [own, Pass.from_page(other)][:: 1 if self._rank < self._peer else -1]
                self._compare(Match(both, sorted([self._rank, self._peer]), reporter))

    def _compare(self, match: Match) -> None:
        one, other = (dict(zip(each.updates, checksums.unpacked(each.sums), strict=True)) for each in match.passes)
        keys = [each for each in one if each in other and each not in self._local]
        found = checksums.between([one[key] for key in keys], [other[key] for key in keys])
        equal = {keys[at] for at in found.same_sample - found.few}
        self._partings = {key: self._partings[key] for key in keys if key in self._partings and key not in equal}
        local = []
        for at in sorted(found.apart | found.rounding | found.few):
            key, is_apart = keys[at], at in found.apart
            if parting := self._partings.get(key) or self._parting(key, match, is_apart):
                self._partings[key] = parting
                parting.passes_apart += is_apart
            elif key in self._equal:
                local.append(key)
        if local and not self.unaveraged and any(match.has_averaged(key) for key in equal):
            self.unaveraged = [key.rpartition("/")[0] for key in local if not match.has_equal_gradients(key)]
        self._local.update(local)
        self._twins = (self._twins & set(keys)) | {key for key in equal if match.has_equal_gradients(key)}
        self._local &= one.keys()
        self._last, self._equal = match, equal

    def _parting(self, key: str, match: Match, is_apart: bool) -> Parting | None:
        """For a parameter that differs now."""
        if (last := self._last) is None or key not in self._equal:
            return Parting(match, "start", is_certain=False) if is_apart and match.has_averaged(key) else None
        if match.passes[0].number == last.passes[0].number + 1:
            why = last.cause(key)
            return Parting(last, why) if last.has_equal_gradients(key) and (is_apart or why != "unknown") else None
        if key not in self._twins or not is_apart:
            return None
        why, has_equal_gradients = match.cause(key), match.has_equal_gradients(key)
        is_certain = has_equal_gradients or why == "settings"  # or else local SGD may have begun
        return Parting(match, why if is_certain else "unknown", is_certain)

    def tell(self, partners: set[int], is_last: bool) -> bool:
        """Whether there was anything to tell. Ranks that are no `partners` may be trying out different settings."""
        parted = {key: each for key, each in self._partings.items() if each.passes_apart >= (1 if is_last else 2)}
        if not parted:
            return False
        key, parting = min(parted.items(), key=lambda each: _priority(each[1]))
        match, why, is_joint = parting.match, parting.why, self._peer in partners
        if not is_joint and why in ("settings", "unknown"):
            self._local |= parted.keys()
            return False
        names = [each.rpartition("/")[0] for each in parted]
        settings = " against ".join(each.settings for each in match.updates(key))
        finding = TwinsDiffer(
            silent=True,
            is_warning=not (is_joint and parting.is_certain),
            at=[(role, place(Site(*line))) for role, line in match.places(key, why) if line],
            parameters=names,
            ranks=match.ranks,
            cause=f"They differ in {listed(names)}. {UPDATES[why].cause.format(settings)}",
            advice=UPDATES[why].advice,
        )
        match.reporter.report(finding)
        return True


def _priority(parting: Parting) -> tuple[object, ...]:
    """The earliest tells most, and of those one whose cause was seen."""
    return not parting.is_certain, parting.match.passes[0].number, parting.why == "unknown"
