"""Tell when a checkpoint's forward or recomputation starts and ends."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from repros.explainer.runtime.core import Runtime
from repros.explainer.runtime.dispatch import Dispatch
from repros.explainer.runtime.events import Checkpoint, CheckpointEnd, CheckpointStart, Saved


class Pairing:
    """A non-reentrant checkpoint pairs saved tensors with recomputed ones by their order."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._saves: list[weakref.ref[Saved]] = []

    def add(self, saved: Saved) -> None:
        self._saves.append(weakref.ref(saved))

    def again(self) -> Callable[[Saved], None]:
        """What to call for each save of one recomputation."""
        firsts = iter(self._saves)

        def pair(saved: Saved) -> None:
            if (reference := next(firsts, None)) and (first := reference()):
                first.recomputed = saved

        return pair


class Checkpoints:
    def __init__(self, runtime: Runtime, dispatch: Dispatch) -> None:
        self._runtime, self._dispatch = runtime, dispatch

    def enter(
        self, checkpoint: Checkpoint, again_in: FrameType | None, function: object = None, arguments: Sequence[Any] = ()
    ) -> Callable[..., None]:
        """Start a run, which is a recomputation if it has a frame. Returns what ends it, given the outputs."""
        thread, events, recomputing = self._runtime.thread, self._runtime.events, again_in is not None
        restore = self._dispatch.as_in_forward() if recomputing else None
        outer = thread.recomputing, thread.watchers
        start = CheckpointStart(checkpoint, recomputing, function, arguments)
        events.emit(start)
        thread.checkpoints.append(checkpoint)
        if again_in is not None:
            thread.recomputing = again_in, checkpoint.site
        self._dispatch.watch_operations(thread.watchers + start.watchers)

        def leave(outputs: object = None) -> None:
            thread.checkpoints.remove(checkpoint)
            thread.recomputing = outer[0]
            self._dispatch.watch_operations(outer[1])
            events.emit(CheckpointEnd(checkpoint, recomputing, outputs))
            if restore:
                restore()

        return leave

    def reentrant(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a checkpoint's function, which is called for the forward and then for each recomputation."""
        checkpoint, has_run = Checkpoint(self._runtime.here(), reentrant=True), False

        def watched(*args: Any) -> Any:
            nonlocal has_run
            if not self._runtime.blocks:
                return function(*args)
            leave = self.enter(checkpoint, sys._getframe() if has_run else None, function, args)
            has_run, outputs = True, None
            try:
                outputs = function(*args)
            finally:
                leave(outputs)
            return outputs

        return watched
