"""Tell when a checkpoint's forward or recomputation starts and ends."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from repros.watch.dispatch import Dispatch
from repros.watch.events import Checkpoint, CheckpointEnd, CheckpointStart, Saved
from repros.watch.observers import Call, Patcher, observed
from repros.watch.runtime import Runtime


class Pairing:
    """A non-reentrant checkpoint pairs saved tensors with recomputed ones by their order."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._saves: list[weakref.ref[Saved]] = []

    def add(self, saved: Saved) -> None:
        self._saves.append(weakref.ref(saved))

    def saves(self) -> Iterator[Saved | None]:
        """The forward's, for one recomputation. Autograd may have freed some."""
        return map(weakref.ref.__call__, self._saves)


def _has_raised(error: BaseException | None) -> bool:
    """Other than to stop a recomputation early."""
    return error is not None and not isinstance(error, torch.utils.checkpoint._StopRecomputationError)


class Checkpoints:
    def __init__(self, runtime: Runtime, dispatch: Dispatch) -> None:
        self._runtime, self._dispatch = runtime, dispatch

    def install(self, patcher: Patcher) -> None:
        patcher.observe(CheckpointFunction, "forward", self._reentrant)

    def enter(
        self,
        checkpoint: Checkpoint,
        recomputing: bool,
        runner: CodeType,
        function: object = None,
        args: Sequence[Any] = (),
    ) -> Callable[..., None]:
        """Start a run, all of which takes place beneath `runner`. Returns what ends it, given the outputs.

        Not its frame: that would keep a checkpoint that has raised alive, and with it its hooks.
        """
        runtime, dispatch, running = self._runtime, self._dispatch, self._runtime.checkpoints
        outer, handled = (running.runner, dispatch.thread.watchers), id(sys.exc_info()[1])
        runtime.emit(start := CheckpointStart(checkpoint, recomputing, function, args))
        running.all.append(checkpoint)
        running.runner, dispatch.thread.watchers = runner, [*outer[1], *start.watchers]
        dispatch.set_keys()

        def leave(outputs: object = None) -> None:
            running.all.remove(checkpoint)
            running.runner, dispatch.thread.watchers = outer
            dispatch.set_keys()
            has_raised = id(sys.exc_info()[1]) != handled and _has_raised(sys.exc_info()[1])
            runtime.emit(CheckpointEnd(checkpoint, recomputing, outputs, has_raised))

        return leave

    def _reentrant(self, forward: Call) -> None:
        """Observe its function, which is called for the forward and then for each recomputation."""
        runtime, (ctx, function, preserve_rng_state, *inputs) = self._runtime, forward.args
        is_cut_off = not any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
        checkpoint, has_run = Checkpoint(runtime.here(), reentrant=True, is_cut_off=is_cut_off), False

        def running(call: Call) -> None:
            nonlocal has_run
            if runtime.blocks and call.caller and not runtime.is_tracing():
                leave = self.enter(checkpoint, has_run, call.caller.f_code, function, call.args)
                call.afterwards.append(lambda: leave(call.result))
            has_run = True

        forward.args = ctx, observed(function, running, runtime.guard), preserve_rng_state, *inputs
