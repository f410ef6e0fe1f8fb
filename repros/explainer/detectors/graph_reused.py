"""Backward reaches a graph that an earlier one has freed."""

from __future__ import annotations

from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from repros.base.messages import FREED
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    MADE_IN_BACKWARD,
    Site,
    TensorRecord,
    Watch,
    ancestry,
    events,
    is_freed,
    leaf_of,
    nodes_from,
    number_of,
    place,
)

_REMEMBERED = 16  # backward passes
_SHARED = (
    "If both losses are to train what made the shared tensor, make it anew for each backward, or, if one step is to "
    "learn from both, add them up and call backward once. If one is not, as a GAN's discriminator loss is not to train "
    "the generator, give that one the tensor detached."
)
_DETACH = (
    "To stop the gradient at the state that is carried over, detach it (h = h.detach()). If it is a running total of "
    "losses, call backward on the new loss alone."
)
_ADD_UP = "If one step is to learn from both losses, add them up and call backward once."
_NOT_THE_FLAG = (
    "retain_graph=True is right only if both passes are meant to go through it, with no step between them. Otherwise "
    "it hides the error, sends gradients where they do not belong and keeps the graph in memory."
)


@dataclass(frozen=True, kw_only=True)
class GraphReused(Finding):
    kind = "graph-reused"
    headline = "backward reached a graph that an earlier backward had freed"


class _Past(NamedTuple):
    site: Site | None
    next_node: int
    freed: dict[int, Site | None]  # by node, the line that saved
    roots: list[TensorRecord]
    steps: int  # how many optimizers had taken by then


def _joint(roots: list[TensorRecord], shared: Container[int | None]) -> tuple[TensorRecord, TensorRecord | None] | None:
    """The newest tensor of the shared part that `roots` were made from, and what was first made from it."""
    lineage = ancestry(roots, stop_at=lambda made: made.node in shared or not made.is_attached)
    if not (tops := [made for made in lineage if made.node in shared]):
        return None
    reached = {tops[-1]}
    for made in lineage:
        if reached.intersection(made.parents) and made.is_attached:
            if made.op:
                return tops[-1], made
            reached.add(made)
    return tops[-1], None


def _is_carried(nodes: dict[int, Any], past: _Past, read: dict[int, Site | None]) -> bool:
    """Whether the newer part of the graph runs a line of the shared part again, with its parameters, as an RNN does."""
    old, new = set[int](), set[int]()
    for number, node in nodes.items():
        leaves = (id(leaf) for parent, _ in node.next_functions if (leaf := leaf_of(parent)) is not None)
        (old if number < past.next_node else new).update(leaves)
    lines = {site[:2] for number, site in past.freed.items() if site and number in nodes}
    return bool(old & new) and any(site[:2] in lines for at, site in read.items() if site and at >= past.next_node)


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow = watch, watch.follow()
        self._past: deque[_Past] = deque(maxlen=_REMEMBERED)
        self._has_inner, self._steps = False, 0
        watch.on(events.OptimizerStepped, self._stepped)
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)

    def _stepped(self, _: events.OptimizerStepped) -> None:
        self._steps += 1

    def _backward_start(self, start: events.BackwardStart) -> None:
        self._has_inner = start.inside is not None

    def _backward_end(self, end: events.BackwardEnd) -> None:
        start = end.start
        if start.inside is not None:
            return
        roots = [made for each in start.roots if isinstance(each, Tensor) and (made := self._flow.of(each))]
        if isinstance(end.error, RuntimeError) and FREED in str(end.error):
            self._explain(start, roots)
        elif not start.keeps_graph:
            self._past.append(_Past(start.site, start.next_node, start.read, roots, self._steps))

    def _earlier(self, nodes: dict[int, Any]) -> tuple[_Past | None, int] | None:
        """The backward that freed a part of this graph, and that part's newest node."""
        for past in reversed(self._past):
            if numbers := past.freed.keys() & nodes.keys():
                return past, max(numbers)
        if self._has_inner:  # it may have freed the graph itself: that is hidden-checkpoint-input
            return None
        # Hooks hear of no number that is saved, as by `x * 2`.
        with self._watch.substituting({}):
            number = next((number for number in sorted(nodes) if is_freed(nodes[number])), -1)
        since = [past for past in self._past if past.next_node > number]
        is_forgotten = len(since) == _REMEMBERED
        return since[0] if since and not is_forgotten else None, number

    def _explain(self, start: events.BackwardStart, roots: list[TensorRecord]) -> None:
        forward = (node for node in nodes_from(start.roots) if MADE_IN_BACKWARD not in node.metadata)
        nodes = {number_of(node): node for node in forward if node.next_functions}
        if (earlier := self._earlier(nodes)) is None:
            return
        (past, number), reporter = earlier, Reporter(self._watch)
        first = _joint(past.roots, {*nodes}) if past else None
        again = _joint(roots, {first[0].node}) if first else None
        made = first[0].site if first else past and past.freed.get(number)
        if made is None and (maker := self._flow.maker_of(number)):
            made = maker.site
        uses = [("used", first and first[1]), ("used again", again and again[1])]
        advice = _SHARED
        if past and _is_carried(nodes, past, start.read):
            advice = _DETACH if past.steps < self._steps else f"{_ADD_UP} {_DETACH}"
        unseen = "" if made else f" {reporter.closely_advice}"
        finding = GraphReused(
            silent=False,
            at=[
                ("made", place(made)),
                *((role, place(use.site)) for role, use in uses if use),
                ("freed", place(past.site) if past else None),
                ("backward", place(start.site)),
            ],
            cause="Two backward passes share a part of one graph. The first freed what that part had saved.",
            advice=f"{advice} {_NOT_THE_FLAG}{unseen}",
            case="second-backward",
        )
        reporter.report(finding)
