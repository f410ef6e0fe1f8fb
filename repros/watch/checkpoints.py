"""Tell when a checkpoint's forward or recomputation starts and ends."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from torch import Tensor

from repros.watch.core import Runtime
from repros.watch.dispatch import Dispatch
from repros.watch.events import Checkpoint, CheckpointEnd, CheckpointStart, Saved


class Pairing:
    """A non-reentrant checkpoint pairs saved tensors with recomputed ones by their order."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._saves: list[weakref.ref[Saved]] = []

    def add(self, saved: Saved) -> None:
        self._saves.append(weakref.ref(saved))

    def again(self) -> Iterator[Saved | None]:
        """The forward's saves, for one recomputation. Autograd may have freed some."""
        return (reference() for reference in self._saves)


def _has_raised(handled: int) -> bool:
    """Other than the exception that was being handled, or that by which a recomputation stops early."""
    error = sys.exc_info()[1]
    return error is not None and id(error) != handled and type(error).__name__ != "_StopRecomputationError"


class Checkpoints:
    def __init__(self, runtime: Runtime, dispatch: Dispatch) -> None:
        self._runtime, self._dispatch = runtime, dispatch

    def enter(
        self,
        checkpoint: Checkpoint,
        recomputing: bool,
        runner: CodeType,
        function: object = None,
        arguments: Sequence[Any] = (),
    ) -> Callable[..., None]:
        """Start a run, all of which takes place beneath `runner`. Returns what ends it, given the outputs.

        Not its frame: that would keep a checkpoint that has raised alive, and with it its hooks.
        """
        thread, events = self._runtime.thread, self._runtime.events
        restore = self._dispatch.as_in_forward() if recomputing and checkpoint.reentrant else None
        outer, handled = (thread.beneath, thread.watchers), id(sys.exc_info()[1])
        start = CheckpointStart(checkpoint, recomputing, function, arguments)
        events.emit(start)
        thread.checkpoints.append(checkpoint)
        thread.beneath = runner, checkpoint.site
        self._dispatch.watch_operations(thread.watchers + start.watchers)

        def leave(outputs: object = None) -> None:
            thread.checkpoints.remove(checkpoint)
            thread.beneath = outer[0]
            self._dispatch.watch_operations(outer[1])
            events.emit(CheckpointEnd(checkpoint, recomputing, outputs, _has_raised(handled)))
            if restore:
                restore()

        return leave

    def reentrant(self, function: Callable[..., Any], inputs: Sequence[object]) -> Callable[..., Any]:
        """Wrap a checkpoint's function, which is called for the forward and then for each recomputation."""
        is_cut_off = not any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
        checkpoint, has_run = Checkpoint(self._runtime.here(), reentrant=True, is_cut_off=is_cut_off), False

        def watched(*args: Any) -> Any:
            nonlocal has_run
            if not self._runtime.blocks:
                return function(*args)
            leave = self.enter(checkpoint, has_run, sys._getframe().f_code, function, args)
            has_run, outputs = True, None
            try:
                outputs = function(*args)
            finally:
                leave(outputs)
            return outputs

        return watched
