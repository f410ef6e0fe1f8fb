"""Tensors that a Function keeps as attributes of its `ctx`. They are entered in the ledger as if they were saved."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from repros.explainer.detectors.overwritten import wording
from repros.explainer.detectors.overwritten.entry import Circumstances, Taint
from repros.explainer.detectors.overwritten.ledger import Ledger
from repros.watch.api import Watch, WeakMap, events, in_function_forward, next_node_number, tensors_within, unobserved


class _Kept(NamedTuple):
    name: str
    saved: events.Saved
    has_history: bool


class Contexts:
    def __init__(self, watch: Watch, ledger: Ledger) -> None:
        """It must hear of a write before the ledger does."""
        self._watch, self._ledger = watch, ledger
        self._waiting: WeakMap[Any, dict[str, events.Saved]] = WeakMap()
        self._entered: WeakMap[Any, list[_Kept]] = WeakMap()
        self._are_waiting = False
        watch.on(events.KeptOnContext, self._kept)
        watch.on(events.Write, self._enter)
        watch.on(events.AddressTaken, self._enter)

    def _kept(self, kept: events.KeptOnContext) -> None:
        self._waiting.put(kept.ctx, {**(self._waiting.get(kept.ctx) or {}), kept.name: kept.saved})
        self._are_waiting = True

    def _enter(self, _: object) -> None:
        """Not while its own forward runs, which may fill a tensor that it has put on `ctx`."""
        if not self._are_waiting:
            return
        running = next_node_number() - 1 if in_function_forward() else None
        for ctx, attributes in self._waiting.items():
            if all(each.node_number != running for each in attributes.values()):
                self._waiting.discard(ctx)
                entered = self._entered.get(ctx) or self._entered.put(ctx, [])
                for name, first in attributes.items():
                    for tensor in tensors_within(vars(ctx).get(name)):
                        self._ledger.add(saved := first.another(), tensor)
                        entered.append(_Kept(name, saved, tensor.requires_grad))
        self._are_waiting = bool(self._waiting)

    def suspects(self, ctx: Any) -> Iterator[tuple[Tensor, Taint, Tensor | None]]:
        """As its backward starts. Each with the values that it had."""
        self._waiting.discard(ctx)
        for name, saved, has_history in self._entered.get(ctx) or ():
            for entry in self._ledger.entries(saved):
                if not (entry.storage and self._ledger.is_suspect(entry) and self._watch.can_use_tensors()):
                    continue
                with unobserved():
                    now = entry.span.tensor() if entry.span else None
                    suspicion = None if now is None else self._ledger.suspicion(entry, now)
                if now is not None and suspicion is not None:
                    taint = Taint(
                        (suspicion._replace(circumstances=Circumstances(attribute=name)),), suspicion.is_wrong
                    )
                    if taint.is_routine:
                        taint = taint.with_doubt(wording.UNPROVED)
                    elif not has_history and not any(write and write.has_history for write, _ in suspicion.changes):
                        taint = taint.with_doubt(wording.NO_HISTORY)
                    yield now, taint, entry.history.before if entry.history and not suspicion.shard else None

    def forget(self, ctx: Any) -> None:
        """Autograd frees no attribute, and the optimizer's step would have us copy each weight that is one."""
        self._entered.discard(ctx)
