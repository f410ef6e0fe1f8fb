"""In a closer look: an entry for each gradient that a node passes on, at the line of the call that made the node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from repros.compare.inside.calls import Calls, Made
from repros.compare.inside.flow import Flow, numbers, readable
from repros.compare.inside.journal import Journal
from repros.compare.inside.sketching import sketch_of
from repros.compare.recording import Entry
from repros.watch.api import Watch, definition, events, function_of, key_of, leaf_of, nodes_from, number_of


def _leads_to_a_leaf(node: Any) -> bool:
    """At once, or through a transpose or a cast. Such a gradient is kept as a result."""
    return not node.next_functions or (len(node.next_functions) == 1 and leaf_of(node.next_functions[0][0]) is not None)


class Backward:
    """For one call of `backward` or `grad`."""

    def __init__(self, watch: Watch, journal: Journal, flow: Flow, calls: Calls, start: events.BackwardStart) -> None:
        self._journal, self._flow, self._calls, self._start = journal, flow, calls, start
        self._incoming: dict[Any, list[Entry]] = defaultdict(list)  # by the node
        self._leaves: list[tuple[Any, Tensor, list[Entry]]] = []  # with what their `.grad` held before
        self._hooks = []
        for node in nodes_from(start.roots):
            if (leaf := leaf_of(node)) is not None:
                self._leaves.append((node, leaf, flow.read_all([leaf.grad])))
            else:
                self._hooks += watch.hook_node(node, after=partial(self._ran, node))

    def _maker_of(self, node: Any) -> Made:
        if made := self._calls.by_node.get(number_of(node)):
            return made
        unknown = Made(node.name(), self._journal.place(self._start.site, node.name()), [], (), is_opaque=True)
        if (function := function_of(node)) is None:
            return unknown
        inner, name = self._calls.first_after.get(number_of(node), unknown), function.__name__
        own = self._journal.place(definition(function.backward, None), name)
        place = own or (inner.place and inner.place | {"op": name})
        return replace(
            inner, name=name, place=place, arguments=(), outputs=[], is_opaque=own is None or inner.is_opaque
        )

    def _ran(self, node: Any, passed_on: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        made, keys = self._maker_of(node), set(map(key_of, readable(given)))
        inputs = numbers([*made.inputs, *made.outputs, *self._incoming.pop(node, ())])
        for gradient, (target, _) in zip(passed_on, node.next_functions, strict=False):
            for part in readable([gradient]) if target is not None and self._journal.is_close else ():
                entry = Entry("node", f"backward of {made.name}", sketch_of(part), made.place, inputs)
                entry.arguments, entry.is_opaque, entry.has_weights = made.arguments, made.is_opaque, True
                is_kept = key_of(part) not in keys and not _leads_to_a_leaf(target)
                self._incoming[target].append(self._journal.add(entry, part if is_kept else None))

    def end(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        place = self._journal.place(self._start.site)
        for node, leaf, before in self._leaves if self._start.accumulates else ():
            for part in readable([leaf.grad]):
                kind, name = ("collective", "all_reduce") if self._calls.has_ddp else ("node", "accumulation")
                inputs = numbers([*before, *self._incoming.get(node, ())])
                entry = Entry(kind, name, sketch_of(part), place and place | {"op": name}, inputs, has_weights=True)
                self._flow.written(part, self._journal.add(entry))
        self._incoming.clear()
        self._leaves.clear()
