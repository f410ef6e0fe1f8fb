"""Put the watch's parts together, and keep them in place while any block is open."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from repros.watch import (
    calls,
    events,
    functions,
    loaders,
    modes,
    module_calls,
    modules,
    patches,
    scaler,
    schedulers,
    seeds,
    self_test,
    states,
    torch_calls,
    tracers,
)
from repros.watch.blocks import Block
from repros.watch.checkpoints import Checkpoints
from repros.watch.collectives import Collectives
from repros.watch.dispatch import Dispatch
from repros.watch.guard import Guard
from repros.watch.hooks import Hooks
from repros.watch.loop import Loop
from repros.watch.observers import Patcher, as_hook
from repros.watch.raw_memory import RawMemory
from repros.watch.recorder import FlowRecorder
from repros.watch.runtime import Runtime
from repros.watch.subscription import Watch
from repros.watch.threads import Threads

_DISTRIBUTED = events.WorldStart, events.WorldEnd, events.Collective, events.Waited
_DDP = events.DdpBuilt, events.DdpForward, events.DdpForwardEnd
_SCALER = events.Scaled, events.Unscaling, events.ScalerStepped
_RAW_MEMORY = events.Write, events.AddressTaken, events.StorageShrunk, events.Gathered, events.TensorMade


@dataclass
class _Source:
    """Patches that are made only once someone subscribes to one of their events."""

    events: Collection[type]
    install: Callable[[Patcher], object]
    is_installed: bool = False
    failure: str | None = None


class Session:
    """There is one for a process, because its kernels stay registered."""

    def __init__(self) -> None:
        self.runtime = runtime = Runtime()
        self._recorder, self._collectives = FlowRecorder(runtime), Collectives(runtime)
        self.dispatch = Dispatch(runtime, self._recorder)
        self._checkpoints, self.hooks = Checkpoints(runtime, self.dispatch), Hooks(runtime, self.dispatch)
        self.threads = Threads(runtime, self.dispatch, self.hooks, self._checkpoints)
        self._loop = Loop(runtime, self.dispatch, self.hooks, self.threads)
        self._sources: list[_Source] = []
        self._lock, self.patches = threading.RLock(), patches.Counted(self._install)
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        """Most forks load data, and the parent answers for its own steps."""
        self.runtime.closely.is_on = False
        self.runtime.reads.pending.clear()

    def _install(self, stack: contextlib.ExitStack) -> None:
        self_test.require("always")
        runtime = self.runtime
        runtime.guard.is_on = True
        runtime.failures.clear()
        watching, upkeep = Patcher(stack, runtime.guard), Patcher(stack, runtime.upkeep)
        for part in (self.dispatch, self.threads, self._checkpoints, self._loop, runtime.ending):
            part.install(watching)
        self.hooks.install(upkeep)
        tracers.install(runtime, self.dispatch, self.threads, upkeep)
        for kind in ("module", "parameter", "buffer"):
            register = getattr(nn.modules.module, f"register_module_{kind}_registration_hook")
            stack.enter_context(register(as_hook(self._registering, runtime.guard)))
        self._sources = [
            _Source([events.TensorMade], self._recorder.install),
            _Source(_RAW_MEMORY, RawMemory(runtime, self._recorder).install),
            _Source(functions.EVENTS, functions.Functions(runtime, self.hooks).install),
            _Source(module_calls.EVENTS, partial(module_calls.install, runtime)),
            _Source([events.TorchCall], partial(torch_calls.install_calls, runtime)),
            _Source([events.FunctionCall], partial(torch_calls.install_functions, runtime)),
            _Source([events.CompiledCall], partial(torch_calls.install_compiled, runtime)),
            _Source([events.ModeSet], partial(modes.install, runtime)),
            _Source(states.EVENTS, partial(states.install, runtime)),
            _Source(loaders.EVENTS, loaders.Loaders(runtime).install),
            _Source([events.Seeded, events.Redrawn], partial(seeds.install, runtime)),
            _Source(_DISTRIBUTED + _DDP, self._collectives.install),
            _Source(schedulers.EVENTS, partial(schedulers.install, runtime)),
            *(_Source([event], partial(calls.install, runtime, event)) for event in calls.METHODS),
        ]
        # A step that GradScaler skips ends too, so this one is always needed.
        self._sources.append(_Source(_SCALER, partial(scaler.install, runtime, self._loop)))
        self.provide(events.Scaled)

    def _registering(self, module: nn.Module, name: str, value: object) -> None:
        modules.remember(module)
        if isinstance(value, nn.Module | nn.Parameter):
            modules.got_a_child(module).added_at[name] = self.runtime.here()
        self.runtime.emit(events.Registration(module, name, value))

    def provide(self, kind: type) -> None:
        for source in self._sources:
            if kind in source.events and source.failure is not None:
                self._source_failed(source, source.failure)
            elif kind in source.events and not source.is_installed:
                source.is_installed, guard = True, Guard(partial(self._source_failed, source))
                guard(source.install)(Patcher(self.patches.stack, guard))
        if kind in (events.Write, events.Operation, events.Seeded):
            self.dispatch.set_keys()

    def _source_failed(self, source: _Source, cause: str) -> None:
        source.failure = cause
        for name, subscriber in list(self.runtime.subscribers.items()):
            if subscriber.events.intersection(source.events):
                self.runtime.switch_off(name, cause)

    def open(
        self, block: Block, subscribers: Mapping[str, Callable[[Watch], object]], stack: contextlib.ExitStack
    ) -> None:
        """The block lasts until `stack` is closed. A subscriber that an open block has started is shared with it."""
        runtime = self.runtime
        stack.enter_context(self.patches.held())
        with self._lock, torch._C.DisableTorchFunction():
            stack.callback(self._close, block)
            runtime.blocks.append(block)
            for name, note in list(runtime.failures.items()):
                block.broke(note, name)
            for name, subscribe in subscribers.items():
                if name not in runtime.subscribers and runtime.guard.is_on:
                    watch = Watch(self, name)
                    runtime.subscribers[name].guard(subscribe)(watch)
        stack.enter_context(self.threads.watched([block]))
        runtime.guard(self._collectives.join)()
        runtime.closely.decide()
        self.dispatch.set_keys()

    def cut_short(self, block: Block, is_between_steps: bool) -> None:
        """The job has neither failed nor left its process group. Half a step is not judged as a whole one."""
        runtime = self.runtime
        runtime.guard.is_on = False  # the job's threads may still run
        if is_between_steps:
            self._close(block, is_cut_short=True)
            return
        with self._lock, torch._C.DisableTorchFunction():
            runtime.blocks.clear()
            runtime.forget()

    def _close(self, block: Block, is_cut_short: bool = False) -> None:
        runtime = self.runtime
        with self._lock, torch._C.DisableTorchFunction():
            if block not in runtime.blocks:
                return
            try:
                is_last = is_cut_short or len(runtime.blocks) == 1
                has_failed = not is_cut_short and runtime.ending.has_failed()
                runtime.emit(events.Closing(is_last, has_failed, is_cut_short))
                runtime.reads.flush()
                if block.whole_process and not is_cut_short:
                    self._collectives.leave()
                runtime.emit(events.Closed(is_last, has_failed, is_cut_short))
                block.closed(has_failed)
            finally:
                runtime.blocks.remove(block)
                if not runtime.blocks:
                    runtime.forget()
