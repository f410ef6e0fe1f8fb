"""Put the runtime's parts together, and keep them in place while any block is open."""

from __future__ import annotations

import contextlib
import os

import torch

from repros.watch import patches, stand_ins, wrappers
from repros.watch.backwards import in_backward
from repros.watch.blocks import Block
from repros.watch.checkpoints import Checkpoints
from repros.watch.collectives import Collectives
from repros.watch.core import Runtime
from repros.watch.dispatch import Dispatch
from repros.watch.events import Closing
from repros.watch.hooks import Hooks
from repros.watch.loop import Loop
from repros.watch.threads import Threads
from repros.watch.tracer import Tracer


class Session:
    """There is one for a process, because its kernels stay registered."""

    def __init__(self) -> None:
        self.runtime = runtime = Runtime()
        self._tracer, self._collectives = Tracer(runtime), Collectives(runtime)
        self._dispatch = Dispatch(runtime, self._tracer)
        self._checkpoints = Checkpoints(runtime, self._dispatch)
        self._hooks = Hooks(runtime, self._dispatch, self._checkpoints)
        self.threads = Threads(runtime, self._hooks)
        self._loop = Loop(runtime, self._dispatch, self._hooks, self.threads)
        self.patches = patches.Counted(self._install)
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        """Most forks load data, and the parent answers for its own steps."""
        self.runtime.closely.rest()
        self.runtime.readings.clear()

    def _install(self, stack: contextlib.ExitStack) -> None:
        runtime = self.runtime
        self._dispatch.learn_all()
        self.threads.hook_patches.hold()
        stack.callback(self.threads.hook_patches.release)
        patches.apply(stack, self.threads.new_threads())
        self._loop.install(stack)
        stand_ins.install(stack, runtime, self._dispatch, self._checkpoints, self._hooks, self._tracer)
        patches.apply(stack, [*self._tracer.patches(), *self._collectives.patches(), *runtime.exit.patches()])
        patches.apply_on_import(stack, "torch._dynamo.convert_frame", self._tracer.ahead_of_the_compiler)
        patches.apply_on_import(stack, "torch._functorch.aot_autograd", self.threads.out_of_the_trace)
        patches.apply(stack, [*wrappers.of_ddp(runtime), *wrappers.of_scaler(runtime, self._loop)])

    def open(self, block: Block) -> None:
        """With the patches held."""
        self.runtime.blocks.append(block)

    def begin(self) -> None:
        """Once a block's detectors have subscribed."""
        self._collectives.join()
        if self.runtime.closely.is_needed and not in_backward():
            self._dispatch.prepare_operations()
            self.runtime.closely.decide()

    def close(self, block: Block) -> None:
        runtime = self.runtime
        if block in runtime.blocks:
            try:
                is_last, has_failed = len(runtime.blocks) == 1, runtime.exit.has_failed()
                with torch._C.DisableTorchFunction():
                    runtime.events.emit(Closing(is_last, has_failed))
                    runtime.readings.settle()
                    if block.whole_process:
                        self._collectives.leave()
                    runtime.events.emit(Closing(is_last, has_failed, is_settled=True))
            finally:
                runtime.blocks.remove(block)
                if not runtime.blocks:
                    self._forget()

    def _forget(self) -> None:
        self.runtime.unsettled.clear()
        self.runtime.readings.clear()
        self.runtime.closely.reset()
        self.runtime.flow.clear()
        self.runtime.events.clear()
