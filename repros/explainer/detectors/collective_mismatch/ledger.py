"""This rank's latest calls, numbered within each group.

Sends and receives from one rank to another count as a group of their own, a *channel*. Making a group counts as its
first collective.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable

from repros.explainer.detectors.collective_mismatch.pages import MESSAGES, Call
from repros.watch.api import events

BUSY, QUIET = 4, 512  # how many of a group's calls are posted. On a GPU, a rank may be far ahead of its stream
_SIZED = "all_reduce", "reduce", "broadcast"


def _terms(collective: events.Collective) -> str:
    """What the ranks must agree in, besides the name."""
    name, tensors, terms = collective.name, collective.tensors, []
    if name in _SIZED and tensors:
        terms.append(f"of {sum(each.numel() * each.element_size() for each in tensors)} bytes")
    elif name in ("gather", "scatter"):
        terms.append(f"of {collective.sent or collective.expected or 0} bytes")
    if collective.reduction and tensors:
        terms.append(f"of {str(tensors[0].dtype).removeprefix('torch.')}")
        terms += [] if collective.reduction == "SUM" else [f"by {collective.reduction}"]
    if collective.root is not None:
        terms.append(f"with root {collective.root}")
    if name == "new_group":
        terms.append(f"of ranks {', '.join(map(str, collective.group.ranks))}")
    return " ".join(terms)


class Ledger:
    def __init__(self, world: events.WorldStart) -> None:
        self._world = world
        self.calls: dict[str, deque[Call]] = {}
        self.ranks: dict[str, tuple[int, ...]] = {}  # of the groups that it is in, with other ranks
        self.starts: dict[str, int] = {}  # in a late block, torch's own count at each group's first call
        self.any_source: list[str] = []  # the groups in which it has received from whichever rank sent
        self._tags: dict[str, int] = {}  # a hash of each channel's so far
        self._newest = ""

    def learn(self, group: events.Group) -> None:
        self.calls.setdefault(group.name, deque(maxlen=QUIET))
        if len(group.ranks) > 1 and self._world.rank in group.ranks:
            self.ranks[group.name] = group.ranks
        else:
            self._newest = group.name

    def add(self, collective: events.Collective, make: Callable[..., Call]) -> tuple[str, Call]:
        """`make` takes the fields that describe the collective, and adds where it was issued."""
        group, terms, tags = collective.group, _terms(collective), 0
        if collective.name in MESSAGES and collective.peer is not None:
            ends = self._world.rank, group.ranks[collective.peer]
            source, target = ends if collective.name == "send" else ends[::-1]
            group = events.Group(f"{group.name}:{source}>{target}", (source, target), 0)
            tags = self._tags[group.name] = hash((self._tags.get(group.name, 0), collective.tag))
            terms = f"{'to' if collective.name == 'send' else 'from'} rank {ends[1]}"
            terms += f" with tag {collective.tag}" if collective.tag else ""
        self.learn(group)
        calls = self.calls[group.name]
        if not self._world.is_new and not calls:
            self.starts[group.name] = group.issued or 0
        number = calls[-1].number + 1 if calls else self.starts.get(group.name, 0)
        calls.append(make(number, collective.name, terms, collective.sent, collective.expected, tags))
        return group.name, calls[-1]

    def latest(self, most: int) -> dict[str, list[Call]]:
        """A large job makes many groups that this rank is not in, so while it is busy only the newest is posted."""
        names = [*self.ranks, *filter(None, [self._newest])] if most == BUSY else self.calls
        return {name: list(itertools.islice(reversed(self.calls[name]), most))[::-1] for name in names}
