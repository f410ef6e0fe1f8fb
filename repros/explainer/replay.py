"""Decide whether changed values change a gradient, by running the backward node with and without the change.

Only this can clear a write that a formula does not notice, such as dropout over a ReLU's output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from repros.explainer.graph import nodes_from
from repros.explainer.ledger import Saved, Write
from repros.explainer.memory import is_readable, same_values, unobserved
from repros.explainer.state import State

History = Sequence[tuple[Write | None, Tensor]]  # each write, with the values just ahead of it


class Replay:
    """One run of one node: what it unpacked, and which of that was spoiled."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.unpacked: dict[Saved, Tensor] = {}
        self.doubts: list[tuple[Saved, History, Callable[[Write | None], None]]] = []  # with how to report
        self.running = False

    def _gradients(self, incoming: Sequence[Tensor | None], saved: Saved, values: Tensor) -> list[Tensor]:
        self.unpacked[saved] = values
        outputs = self.node(*incoming)
        return [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]

    def _matters(self, incoming: Sequence[Tensor | None], saved: Saved, before: Tensor, after: Tensor) -> bool:
        spoiled = self.unpacked[saved]
        try:
            # Both are copies, so that their layout, and with it the rounding, is the same.
            wrong = self._gradients(incoming, saved, after.to(spoiled, copy=True))
            right = self._gradients(incoming, saved, before.to(spoiled))
            return not all(is_readable(a) and same_values(a, b) for a, b in zip(wrong, right, strict=True))
        except RuntimeError:  # the old values no longer even fit
            return True
        finally:
            self.unpacked[saved] = spoiled

    def settle(self, incoming: Sequence[Tensor | None]) -> None:
        self.running = True
        for saved, history, blame in self.doubts:
            matters = partial(self._matters, incoming, saved, history[0][1])
            with unobserved():
                if not matters(self.unpacked[saved]):
                    continue
                # The first write after which the gradient differs, which need not be the first write.
                harmful = (write for (write, _), (_, after) in pairwise(history) if matters(after))
                culprit = next(harmful, history[-1][0])
            blame(culprit)


def arm(state: State, roots: Iterable[Any]) -> list[Any]:
    """Hook the nodes that hold a changed tensor, and return the handles.

    This cannot wait for the unpacking: the engine keeps a node's inputs only if it had a hook beforehand.
    """
    numbers = {saved.node_number for saved in state.ledger.suspects}
    if not numbers:
        return []

    def begin(node: Any, _: object) -> None:
        state.thread.replay = Replay(node)

    def end(_: object, incoming: Sequence[Tensor | None]) -> None:
        try:
            if state.thread.replay is not None:
                state.thread.replay.settle(incoming)
        finally:
            state.thread.replay = None

    handles = []
    for node in nodes_from(roots):
        # A Python backward may have side effects, so it is never run again.
        if not isinstance(node, torch.autograd.function.BackwardCFunction) and node._sequence_nr() in numbers:
            handles += [node.register_prehook(partial(begin, node)), node.register_hook(end)]
    return handles
