"""Graphs of finished steps stay alive, and their number keeps growing.

Every graph begins at nodes that read a parameter. Those of one step are given one tag, which lives as long as any of
them, and so as long as any tensor that was computed from them.
"""

from __future__ import annotations

import gc
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    KeeperSearch,
    Ref,
    Site,
    TensorRecord,
    Watch,
    ancestry,
    events,
    flow_mark,
    history_of,
    leaf_of,
    next_node_number,
    nodes_from,
    place,
)

_TAG = "repros.graph"  # in a node's metadata
_GRACE = 2  # steps for which a loop's own variables hold a graph
# Graphs: from which on the line is looked for; that are a leak; and that are worth a warning if they are let go again.
_SUSPICIOUS, _ENOUGH, _MANY = 4, 8, 16
_FORWARDS = 4  # count as one graph of an evaluation, until a backward has shown how large one is
_SEARCH_FOR = 24  # steps
_EVERY = 31  # steps, one is tagged even if nothing is growing
_KEEP_THE_VALUE = "Keep the value and not its history: call .item() or .detach() on it"
_NO_GRAD = "If no backward is to pass through it, compute it under torch.no_grad()."


@dataclass(frozen=True, kw_only=True)
class GraphLeak(Finding):
    kind = "graph-leak"
    headline = "graphs that are done with stay alive, and memory grows"

    graphs: int

    def identity(self) -> tuple[object, ...]:
        return self.kind, *[(at["file"], at["line"]) for _, at in self.at if at][:1]


class _Tag:
    """Only nodes hold it."""


class _Graph(NamedTuple):
    tag: Ref[_Tag]
    number: int  # of the step, or of the forward in an evaluation
    first_node: int


class _Pile:
    """The graphs of one sort. A job may keep them for `patience` steps on purpose."""

    def __init__(self, role: str, patience: int) -> None:
        self.role, self.patience = role, patience
        self.site: Site | None = None  # where the latest was tagged
        self.graphs: list[_Graph] = []  # alive after their grace
        self.number = self.peak = self.let_go = 0
        self.line: tuple[str, Site] | None = None  # that keeps them, with its role
        self.search: KeeperSearch | None = None
        self.suspicious, self.searches_until = _SUSPICIOUS, -1
        self.since, self._first_node = flow_mark(), next_node_number()
        self._young: list[_Graph] = []

    def tag(self, site: Site | None) -> _Tag:
        if not self._young or self._young[-1].number != self.number or (tag := self._young[-1].tag()) is None:
            self._young = [each for each in self._young if each.number != self.number]
            self._young.append(_Graph(Ref(tag := _Tag()), self.number, self._first_node))
            self.site = site
        return tag

    def count(self) -> None:
        alive = [each for each in self.graphs if each.tag() is not None]
        self.let_go, self.graphs = self.let_go + len(self.graphs) - len(alive), alive

    def advance(self) -> bool:
        """Whether it has got another graph."""
        self.count()
        self.number, self._first_node = self.number + 1, next_node_number()
        due = [each for each in self._young if each.number < self.number - _GRACE]
        self._young, kept = self._young[len(due) :], [each for each in due if each.tag() is not None]
        self.graphs += kept
        self.peak = max(self.peak, len(self.graphs))
        return bool(kept)

    @property
    def is_suspect(self) -> bool:
        return self.searches_until >= 0

    def only_grows(self, age: int = 0) -> bool:
        """A window lets go of as many as it takes, and so does a list that is emptied after each episode."""
        has_enough = len(self.graphs) >= _ENOUGH and self.graphs[_ENOUGH - 1].number <= self.number - age
        is_recent = has_enough and self.graphs[-1].number > self.number // 2
        return is_recent and self.is_suspect and 4 * self.let_go < len(self.graphs)


def _is_a_link(made: TensorRecord, older: TensorRecord) -> bool:
    """Whether `older` comes from what the same line made before."""
    lineage = ancestry([older], stop_at=lambda each: not each.is_attached)
    return any(each.op == made.op and each.site and made.site and each.site[:3] == made.site[:3] for each in lineage)


def _chaining_line(records: list[TensorRecord], since: int) -> Site | None:
    """Of `records`, which are newer than a flow mark, the one that joins its step's graph to the one before."""
    pairs = [(made, parent) for made in records if made.is_attached for parent in made.parents]
    carried = [(made, old) for made, old in pairs if old.order < since and old.is_attached and old.parameter is None]
    carried.sort(key=lambda pair: pair[1].order - pair[0].order)
    return next((made.site for made, old in carried[:_MANY] if _is_a_link(made, old)), None)


def _reads_a_leaf(node: Any) -> bool:
    return any(leaf_of(parent) is not None for parent, _ in node.next_functions)


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow = watch, watch.follow()
        self._spent = _Pile("backward", patience=128)  # backward has freed them, so they are of no more use
        self._unspent = _Pile("made", patience=1000)  # they may be waiting for the end of an episode
        self._evaluated = _Pile("made", patience=0)  # made in eval mode, counted in graphs as large as a step's
        self._largest = self._tagged = 0  # nodes: that one backward has reached, and in the evaluation's latest graph
        self._uses = Counter[int]()  # of each parameter, in that graph
        self._reached: set[int] = set()  # the ids of the tags that this step's backward passes have found
        self._grew_in, self._is_told = 0, False
        watch.on(events.TensorMade, self._made)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.StepEnd, self._step_end)
        watch.on(events.Closing, self._closing)

    def _made(self, event: events.TensorMade) -> None:
        made = event.record
        if self._is_told or made.node is None or all(each.parameter is None for each in made.parents):
            return
        if (node := history_of(event.tensor)) is None:
            return
        module = made.site.module() if made.site and made.site.module else None
        if module is None or module.training:
            node.metadata[_TAG] = self._unspent.tag(made.site)
            return
        node.metadata[_TAG], self._tagged = self._evaluated.tag(made.site), self._tagged + 1
        self._uses.update(each.parameter for each in made.parents if each.parameter is not None)
        if self._tagged >= self._largest if self._largest else max(self._uses.values()) > _FORWARDS:
            self._tagged, self._uses = 0, Counter()
            self._advance(self._evaluated)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        start, step = end.start, self._spent.number
        is_due = self._watch.is_close() or step <= self._grew_in + 2 * _GRACE or not step % _EVERY
        if self._is_told or not is_due or start.inside is not None:
            return
        nodes = [node for node in nodes_from(start.roots) if _TAG in node.metadata or _reads_a_leaf(node)]
        tags = [id(node.metadata[_TAG]) for node in nodes if _TAG in node.metadata]
        self._largest = max(self._largest, len(tags))
        self._reached.update(tags)
        for node in nodes:
            if not start.keeps_graph:
                node.metadata[_TAG] = self._spent.tag(start.site)
            elif _TAG not in node.metadata:
                node.metadata[_TAG] = self._unspent.tag(start.site)

    def _advance(self, pile: _Pile) -> None:
        if pile.advance():
            self._grew_in = self._spent.number
            if pile is self._unspent and len(pile.graphs) > 1:
                self._watch.watch_closely(_GRACE + 1)  # no backward may lead to them
        if not pile.is_suspect and len(pile.graphs) >= pile.suspicious:
            self._begin_search(pile)
        elif pile.is_suspect and pile.line is None:
            self._search(pile)
        pile.since = flow_mark()

    def _begin_search(self, pile: _Pile) -> None:
        if gc.isenabled():  # a graph in a cycle of garbage is on its way out
            gc.collect()
        pile.count()
        if len(pile.graphs) < pile.suspicious:
            pile.suspicious *= 2
            return
        pile.searches_until = pile.number + _SEARCH_FOR
        pile.search = self._watch.search_for_keeper(range(pile.graphs[0].first_node, pile.graphs[-1].first_node))
        self._watch.watch_closely(_GRACE + 1)

    def _search(self, pile: _Pile) -> None:
        if pile.search and pile.search.line:
            pile.line = "kept", pile.search.line
        elif pile.number <= pile.searches_until and (site := _chaining_line(self._flow.since(pile.since), pile.since)):
            pile.line = "chained", site
        if pile.search and (pile.line or pile.number > pile.searches_until):
            pile.search.end()

    def _step_end(self, _: events.StepEnd) -> None:
        self._judge_evaluation()
        for pile in (self._spent, self._unspent):
            if not self._is_told:
                self._advance(pile)
                if pile.only_grows(pile.patience):
                    self._tell(pile, f"The graphs of {len(pile.graphs)} earlier steps were still alive.")
        if (spent := self._spent).is_suspect and spent.peak >= max(_MANY, 2 * len(spent.graphs)):
            self._tell(spent, f"The graphs of {spent.peak} steps piled up before they were let go.", is_sure=False)

    def _judge_evaluation(self) -> None:
        """What a model itself carries on, as a recurrent one that generates, is one long forward."""
        pile = self._evaluated
        is_the_loops = pile.line and not pile.line[1].module
        if is_the_loops and pile.peak >= max(_ENOUGH - _GRACE, 2 * len(self._reached)):
            cause = "The graphs of many forwards in eval mode piled up, and no backward used them."
            self._tell(pile, cause, is_sure=False)
        pile.peak, self._reached = 0, set()

    def _closing(self, event: events.Closing) -> None:
        """By the count at the last step, since the function that held them may have returned."""
        self._judge_evaluation()
        for pile in (self._spent, self._unspent):
            if pile.only_grows():
                cause = f"The graphs of {len(pile.graphs)} earlier steps were still alive."
                self._tell(pile, cause, is_sure=pile is self._spent or not event.is_cut_short)

    def _tell(self, pile: _Pile, cause: str, is_sure: bool = True) -> None:
        if self._is_told:
            return
        self._is_told = True
        self._search(pile)
        for search in filter(None, (self._spent.search, self._unspent.search, self._evaluated.search)):
            search.end()
        at = [*([pile.line] if pile.line else []), (pile.role, pile.site)]
        unseen = "" if pile.line else " The line that keeps them was not seen."
        finding = GraphLeak(
            silent=True,
            is_warning=not is_sure,
            at=[(role, place(site)) for role, site in at],
            graphs=pile.peak,
            cause=f"{cause} A tensor with history keeps alive the whole graph that made it.{unseen}",
            advice=f"{_KEEP_THE_VALUE}." if pile is self._spent else f"{_KEEP_THE_VALUE}. {_NO_GRAD}",
            case="total-keeps-graphs" if pile is self._spent else None,
        )
        Reporter(self._watch).report(finding)
