"""One DDP model on this rank: its checksums step by step, and how they compare with another rank's."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from repros.explainer.detectors.ranks_differ import checksums
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, reduced_by, values

_FIRST, _LAST, _EVERY = 4, 4, 64  # which steps are kept. Ranks that share no collective drift apart in time


@dataclass
class Step:
    """`tag` is the same on each rank: the count of the group's collectives, and of steps since that last moved."""

    tag: str
    number: int
    reporter: Reporter
    backward: Site | None
    parameters: list[int]
    sums: dict[str, str] = field(default_factory=dict)  # "before" and "after" it, as JSON
    cause: tuple[str, Site | None] | None = None
    differing: dict[str, list[int]] = field(default_factory=dict)  # once it has been compared
    peer: int = -1


class Replica:
    def __init__(self, ddp: Any, name: str, ranks: tuple[int, ...], built: Site | None) -> None:
        self.ddp, self.name, self.ranks, self.built = weakref.ref(ddp), name, ranks, built
        self.reduced = set(map(id, reduced_by(ddp)))
        self.steps: list[Step] = []
        self.current: Step | None = None
        self.has_synced = False
        self.last_forward, self.passes = -1, 0  # a mark in the flow, and the backward passes since
        self.second_backward: Site | None = None
        self.unsynced: tuple[str, Site | None] | None = None  # how this step's forward went round the averaging
        self.looks_left = 3  # for the line that went round it. A GAN's generator also has steps with no forward
        self.is_settled = False
        self._count, self._issued, self._since = 0, -1, 0

    def parameters(self) -> list[Tensor]:
        ddp = self.ddp()
        return [] if ddp is None else [each for each in reduced_by(ddp) if values.has_numbers(each)]

    def begin(self, issued: int, reporter: Reporter, backward: Site | None, parameters: list[Tensor]) -> Step:
        self._since, self._issued = self._since + 1 if issued == self._issued else 0, issued
        self.current = Step(f"{issued}.{self._since}", self._count, reporter, backward, list(map(id, parameters)))
        self._count += 1
        self.steps = [each for each in self.steps if self._is_kept(each.number)] + [self.current]
        return self.current

    def _is_kept(self, number: int) -> bool:
        age = self._count - number
        return number < _FIRST or age <= _LAST or (number % _EVERY < 2 and age <= 2 * _EVERY)

    def page(self) -> dict[str, dict[str, str]]:
        return {each.tag: each.sums for each in self.steps if "after" in each.sums}

    def compare(self, peer: int, page: dict[str, dict[str, str]]) -> None:
        for step in self.steps:
            if "after" in step.sums and step.tag in page and not any(step.differing.values()):
                step.differing = {
                    when: checksums.differing(ours, page[step.tag][when]) for when, ours in step.sums.items()
                }
                step.peer = peer

    def first_apart(self) -> tuple[Step, list[int]] | None:
        """The step after which they differ, with the ids of the parameters that do.

        A sharded optimizer's replicas differ for a moment after its step, and noisy weights during the forward. So it
        takes both, unless a cause was seen.
        """
        compared = {each.number: each for each in self.steps if each.differing}
        for number, step in compared.items():
            following = compared.get(number + 1)
            if step.differing["after"] and (step.cause or (following and following.differing["before"])):
                step.cause = step.cause or (following.cause if following else None)
                earlier = compared.get(number - 1) if step.differing["before"] else None
                first = earlier if earlier and not step.cause else step
                return first, [step.parameters[at] for at in step.differing["after"]]
        return None

    def has_agreed_since(self, step: Step) -> bool:
        later = [each.differing for each in self.steps if each.number > step.number and each.differing]
        return any(not differing for each in later for differing in each.values())
