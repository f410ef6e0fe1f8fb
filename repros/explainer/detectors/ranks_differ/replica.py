"""One DDP model on this rank: what each step did with it, and its checksums before and after."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from repros.explainer.detectors.ranks_differ import checksums
from repros.explainer.detectors.ranks_differ.traffic import Totals
from repros.explainer.reporter import Reporter
from repros.watch.api import Change, Site, full_names, replicated_by, wrapping_of

# Which steps are posted. Ranks that share no collective drift apart in time, so the latest may not be enough.
_FIRST, _LAST, _EVERY = 4, 4, 64
_KEPT = 2 * _EVERY  # of its own, since a page from another machine is some steps old


class Cause(NamedTuple):
    why: str  # a key of `wording.CAUSES`
    site: Site | None


class Layout(NamedTuple):
    """Of the parameters that are compared, in order."""

    ids: list[int]
    names: list[str]  # in the module that DDP wraps
    paths: list[str]  # in the whole model, as findings give them
    sizes: list[int]
    frozen: set[int]

    def paths_of(self, ids: set[int]) -> list[str]:
        return [path for key, path in zip(self.ids, self.paths, strict=True) if key in ids]

    def size_of(self, ids: set[int]) -> int:
        return sum(size for key, size in zip(self.ids, self.sizes, strict=True) if key in ids)


@dataclass
class Look:
    traffic: Totals  # by then
    sums: str = ""  # once they have been read


@dataclass
class Step:
    """`tag` is the same on each rank: the count of the group's collectives, and of steps since that last moved."""

    tag: str
    number: int
    reporter: Reporter
    backward: Site | None
    layout: Layout
    looks: dict[str, Look] = field(default_factory=dict)  # "before" and, if this rank stepped, "after"
    stepped_at: Site | None = None
    cause: Cause | None = None
    changes: dict[int, Change] = field(default_factory=dict)
    is_over: bool = False  # and read

    def page(self) -> dict[str, Any]:
        line = self.stepped_at and self.stepped_at[:2]
        return {"elements": sum(self.layout.sizes), "line": line} | {key: each.sums for key, each in self.looks.items()}


class Replica:
    def __init__(self, ddp: Any, name: str, ranks: tuple[int, ...], built: Site | None) -> None:
        self.ddp, self.name, self.ranks, self.built = weakref.ref(ddp), name, ranks, built
        # What is said of it is kept here, since it may be freed before another rank is heard from.
        self.wrapping, self.kind = wrapping_of(ddp), type(ddp.module).__name__
        self.reduced = set(self.wrapping.reduced)
        self.hook, self.has_joined = "", False
        self.steps: list[Step] = []
        self.current: Step | None = None
        self.has_synced = False  # in this step of the optimizer
        self.last_forward, self.passes = -1, 0  # a mark in the flow, and the backward passes that reached it since
        self.by_grad: Site | None = None  # a call of autograd.grad since that forward
        self.second_backward: Site | None = None
        self.unsynced: Cause | None = None  # how a forward went round the averaging, since the last that did not
        self.bypass = Cause("bypassed", None)  # the latest call that was seen to go round it
        self.looks_left = 3  # close watches, to find that call
        self.was_stepped = False  # by an optimizer, in this step
        self.last_look: Look | None = None
        self.is_settled = False
        self.trained: Step | None = None  # the latest that changed it, or else the first
        self._averaged: list[int] = []  # the latest steps that came after much had been sent, as in local SGD
        self._count, self._issued, self._since = 0, -1, 0

    def parameters(self) -> dict[str, Tensor]:
        return {} if (ddp := self.ddp()) is None else replicated_by(ddp)

    def layout_of(self, parameters: dict[str, Tensor]) -> Layout:
        own, last = parameters.values(), self.steps[-1].layout if self.steps else None
        ids, names = list(map(id, own)), list(parameters)
        paths = last.paths if last and (last.ids, last.names) == (ids, names) else self._paths(parameters)
        frozen = {id(each) for each in own if not each.requires_grad}
        layout = Layout(ids, names, paths, [each.numel() for each in own], frozen)
        return last if last and layout == last else layout  # to keep one copy

    def _paths(self, parameters: dict[str, Tensor]) -> list[str]:
        return list(full_names(self.kind, {id(each): name for name, each in parameters.items()}).values())

    def begin(self, issued: int, traffic: Totals, reporter: Reporter, backward: Site | None, layout: Layout) -> Step:
        self._since, self._issued = self._since + 1 if issued == self._issued else 0, issued
        if self.steps and 2 * (traffic.sent - self.steps[-1].looks["before"].traffic.sent) >= sum(layout.sizes):
            self._averaged = [*self._averaged[-1:], self._count]
        step = Step(f"{issued}.{self._since}", self._count, reporter, backward, layout, {"before": Look(traffic)})
        self.steps = [each for each in self.steps if self._count - each.number < _KEPT or self._is_posted(each)]
        self.steps.append(step)
        self.current = step
        self._count += 1
        return step

    def end(self, step: Step) -> None:
        """Its looks have been read."""
        step.is_over = all(each.sums for each in step.looks.values())
        before, after = step.looks["before"], step.looks.get("after")
        if step.is_over and (not self.trained or (after and not checksums.have_same_samples(before.sums, after.sums))):
            self.trained = step

    def _is_posted(self, step: Step) -> bool:
        number, age = step.number, self._count - step.number
        is_at_an_average = number in self._averaged or number + 1 in self._averaged
        return number < _FIRST or age <= _LAST or (number % _EVERY < 2 and age <= _KEPT) or is_at_an_average

    def page(self) -> dict[str, Any]:
        return {each.tag: each.page() for each in self.steps if each.is_over and self._is_posted(each)}

    def last_page(self) -> dict[str, Any] | None:
        """What it has `touched` since it was `trained`, as for an export, may differ from other ranks'."""
        look, trained = self.last_look, self.trained
        if not (look and look.sums and trained and trained.layout.ids == self.steps[-1].layout.ids):
            return None
        touched = checksums.changed(trained.looks.get("after", trained.looks["before"]).sums, look.sums)
        return {"elements": sum(trained.layout.sizes), "sums": look.sums, "touched": touched, "trained": trained.tag}
