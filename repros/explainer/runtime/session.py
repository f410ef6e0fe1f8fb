"""Put the runtime's parts together, and keep them in place while any block is open."""

from __future__ import annotations

import contextlib

from repros.explainer.runtime import patches, stand_ins
from repros.explainer.runtime.blocks import Block
from repros.explainer.runtime.checkpoints import Checkpoints
from repros.explainer.runtime.core import Runtime
from repros.explainer.runtime.dispatch import Dispatch
from repros.explainer.runtime.events import Closing
from repros.explainer.runtime.hooks import Hooks
from repros.explainer.runtime.loop import Loop
from repros.explainer.runtime.threads import Threads


class Session:
    """There is one for a process, because its kernels stay registered."""

    def __init__(self) -> None:
        self.runtime = runtime = Runtime()
        self._dispatch = Dispatch(runtime)
        self._checkpoints = Checkpoints(runtime, self._dispatch)
        self._hooks = Hooks(runtime, self._dispatch, self._checkpoints)
        self.threads = Threads(runtime, self._hooks)
        self._loop = Loop(runtime, self._dispatch, self._hooks, self.threads)
        self._patches = patches.Counted(self._install)

    def _install(self, stack: contextlib.ExitStack) -> None:
        stack.callback(self.runtime.events.clear)
        self._dispatch.learn_all()
        self.threads.hook_patches.hold()
        stack.callback(self.threads.hook_patches.release)
        patches.apply(stack, self.threads.new_threads())
        self._loop.install(stack)
        stand_ins.install(stack, self.runtime, self._dispatch, self._checkpoints, self._hooks)

    def open(self, block: Block) -> None:
        self._patches.hold()
        self.runtime.blocks.append(block)

    def close(self, block: Block) -> None:
        if block in self.runtime.blocks:
            try:
                self.runtime.events.emit(Closing(is_last=len(self.runtime.blocks) == 1))
            finally:
                self.runtime.blocks.remove(block)
                self._patches.release()
