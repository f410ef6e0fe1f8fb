"""A reentrant checkpoint's recomputation that reads what its own forward left in a cache.

That forward ran under `no_grad`, so what it left has no history. The outputs may be the same, and a gradient is lost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from repros.explainer.detectors.recompute_differs.transcript import Difference, Transcript, shapes_read
from repros.watch.api import Site, TensorRecord, Watch, ancestry, events, flow_mark, history_of, nodes_from, number_of

_ALIASES = "detach", "data"
_ACCOUNT = "read a tensor that the checkpoint's forward had left behind, with no history, since that ran under no_grad"


class _Use(NamedTuple):
    cached: TensorRecord
    op: str
    site: Site | None
    shapes: list[tuple[int, ...]]
    node: int


def _line(op: str | None, site: Site | None) -> object:
    return op, site and (site[:2], site.inside)


def _is_from_history(made: TensorRecord, cut_by: Sequence[str]) -> bool:
    def ends(each: TensorRecord) -> bool:
        return each.is_attached or not each.is_float or each.op in cut_by

    return any(each.is_attached for each in ancestry([made], stop_at=ends))


class Caches:
    def __init__(self, watch: Watch) -> None:
        """As the forward starts."""
        self._watch, self._flow = watch, watch.follow()
        self._forward = range(start := flow_mark(), start)  # the orders of its records
        self._has_history: dict[object, bool] = {}  # of what each line made in the recomputation
        self._uses: list[_Use] = []

    def forward_ended(self) -> None:
        self._forward = range(self._forward.start, flow_mark())

    def in_recomputation(self, operation: events.Operation) -> None:
        op, site = operation.operator.name, self._watch.here()
        node = next(filter(None, map(history_of, operation.outputs)), None)
        self._has_history[_line(op, site)] = node is not None or self._has_history.get(_line(op, site), False)
        for tensor in operation.read if node else ():
            made = None if tensor.requires_grad else self._flow.of(tensor)
            if made is not None and made.order in self._forward:
                self._uses.append(_Use(made, op, site, shapes_read(operation), number_of(node)))

    def difference(self, forward: Transcript, outputs: Sequence[Tensor]) -> Difference | None:
        """A table or a mask needs no gradient, and nor does what was detached, if the forward used it in that way."""
        uses, self._uses = self._uses, []
        uses = [use for use in uses if _is_from_history(use.cached, ())]
        nodes = set(map(number_of, nodes_from(outputs))) if uses else set()
        doubtful = None
        for cached, op, site, shapes, _ in (use for use in uses if use.node in nodes):
            maker = cached
            while maker.op in (None, *_ALIASES) and maker.parents:
                maker = maker.parents[0]
            has_history, is_uncut = (
                self._has_history.get(_line(maker.op, maker.site)),
                _is_from_history(cached, _ALIASES),
            )
            if has_history and (is_uncut or not any((line.op, line.shapes) == (op, shapes) for line in forward.lines)):
                return Difference(site, op, _ACCOUNT, is_cached=True)
            if has_history is None and is_uncut:  # that line did not run again. It may be under a no_grad of its own
                doubtful = doubtful or Difference(site, op, _ACCOUNT, is_cached=True, is_doubtful=True)
        return doubtful
