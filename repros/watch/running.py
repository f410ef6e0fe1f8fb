"""Which backward and which checkpoints a thread is in.

On a GPU, nodes run on a thread of autograd's that serves every caller in turn, and has none of their Python state. All
that tells them apart there is the id of the engine's task, which the caller is never given. So while several threads
run backward at once, each but the first has its root nodes report that id.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import CodeType

import torch

from repros.watch import compat
from repros.watch.blocks import Block
from repros.watch.events import BackwardStart, Checkpoint, Saved
from repros.watch.graph import nodes_from

_current_task = torch._C._current_graph_task_id


def in_backward() -> bool:
    return _current_task() != -1


class RunningCheckpoints(threading.local):
    def __init__(self) -> None:
        self.all: list[Checkpoint] = []  # outermost first
        self.runner: CodeType | None = None  # all of the innermost one runs beneath this


@dataclass(eq=False)
class Caller:
    """An outermost backward, and the state of the thread that called it."""

    start: BackwardStart
    blocks: Sequence[Block]
    checkpoints: Sequence[Checkpoint]
    has_only_our_hooks: bool
    is_compiled: bool  # by compiled autograd, which would trace any hook that we put on a node


class _PerThread(threading.local):
    caller: Caller | None = None  # while it runs a backward of its own


class Backwards:
    def __init__(self) -> None:
        self.running: list[tuple[BackwardStart, Caller | None]] = []  # inner ones too, and those last
        self._by_task: dict[int | None, Caller] = {}  # under None, the one whose tasks do not report
        self._thread = _PerThread()

    def served(self) -> Caller | None:
        """On a device's thread: the one that it works for now."""
        if not (newest := self.running[-1:]) or self._thread.caller or (task := _current_task()) == -1:
            return None
        return self._by_task.get(task) or self._by_task.get(None) or newest[0][1]

    def caller(self) -> Caller | None:
        """Of the outermost backward that this thread is in, as its caller or as a device's thread."""
        return self._thread.caller or self.served()

    def note_read(self, saved: Saved) -> None:
        if saved.is_from_forward and (caller := self._thread.caller or self.served()):
            caller.start.read[saved.node_number] = saved.site

    def enter(self, start: BackwardStart, outermost: Caller | None, undo: list[Callable[[], object]]) -> None:
        """For each call of the engine. What ends it is added to `undo`."""
        if outermost:
            undo.append(partial(setattr, self._thread, "caller", self._thread.caller))
            self._thread.caller = outermost
        caller = self.caller()
        self.running.append((start, caller))
        undo.append(partial(self.running.remove, (start, caller)))
        if outermost and self._by_task.setdefault(None, outermost) is outermost:
            undo.append(partial(self._by_task.pop, None))
        elif caller and self._by_task.get(None) is not caller and not caller.is_compiled:

            @compat.never_compile
            def report(_: object) -> None:
                self._by_task[_current_task()] = caller
                undo.append(partial(self._by_task.pop, _current_task(), None))

            undo += [node.register_prehook(report).remove for node in nodes_from(start.roots, stop_at=lambda _: True)]
