"""Decide whether changed values change a gradient, by running the backward node with and without the change.

Only this can clear a write that a formula does not notice, such as dropout over a ReLU's output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from repros.explainer.detectors.overwritten.entry import Suspicion, Taint
from repros.explainer.detectors.overwritten.history import WriteHistory
from repros.explainer.detectors.overwritten.proof import change_of, is_proved
from repros.watch.api import Flag, Watch, events, is_readable, is_wrapper, parts_of, unobserved, values


def _bare(tensor: Tensor) -> Tensor:
    """A wrapper's own operators may be collectives, which the other ranks would not join."""
    if not is_wrapper(tensor):
        return tensor
    (part,) = parts_of(tensor)
    return part


def _fitted(gradient: Tensor, right: Tensor) -> Tensor:
    """As the engine does, for a tensor whose shape was changed in place."""
    return gradient if gradient.is_nested or gradient.shape == right.shape else gradient.sum_to_size(right.shape)


class Replay:
    """One run of one node: what it unpacked, and which of that is suspect."""

    def __init__(self, watch: Watch, node: Any) -> None:
        self._watch, self._node = watch, node
        self.unpacked: dict[events.Saved, Tensor] = {}
        self.checks: list[
            tuple[events.Saved, WriteHistory, Suspicion, Callable[[Suspicion], None]]
        ] = []  # with who hears of it
        self.recomputed: list[tuple[events.Saved, Tensor, Taint, Callable[[Taint], None]]] = []  # with the right values

    def _gradients(self, incoming: Sequence[Tensor | None], saved: events.Saved, held: Tensor) -> list[Tensor]:
        bare = {each: _bare(tensor) for each, tensor in self.unpacked.items()}
        # Always a copy, so that the layout, and with it the rounding, is the same in every run.
        with self._watch.substituting({**bare, saved: held.to(bare[saved], copy=True)}):
            outputs = self._node(*(each if each is None else _bare(each) for each in incoming))
        return [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]

    def _matters(self, incoming: Sequence[Tensor | None], saved: events.Saved, before: Tensor, after: Tensor) -> Flag:
        try:
            runs = list(zip(*(self._gradients(incoming, saved, each) for each in (after, before, before)), strict=True))
            runs = [(_fitted(wrong, right), right, control) for wrong, right, control in runs]
        except (RuntimeError, ValueError, IndexError):  # the old values no longer fit, or a wrapper has several parts
            return values.always(before.device)
        change = change_of([(before, after)])
        flags = [
            is_proved(self._watch, wrong, right, control, change)
            if is_readable(wrong)
            else values.always(before.device)
            for wrong, right, control in runs
        ]
        return values.any_of(flags).to(before.device) if flags else ~values.always(before.device)

    def settle(self, incoming: Sequence[Tensor | None]) -> None:
        """Narrow each suspicion to the writes after which the gradient differs."""
        for saved, right, taint, tell in self.recomputed:
            with unobserved():
                tell(taint.only_if(self._matters(incoming, saved, right, parts_of(self.unpacked[saved])[0])))
        for saved, history, suspicion, hear in self.checks:
            with unobserved():
                before, changes = history.before, []
                steps = history.steps(parts_of(self.unpacked[saved])[0])
                for (write, changed), (_, after) in zip(suspicion.changes, steps, strict=False):
                    if before is not None and after.copy is not None:
                        changed = changed & self._matters(incoming, saved, before, after.copy)
                    changes.append((write, changed))
            hear(suspicion._replace(changes=changes))
