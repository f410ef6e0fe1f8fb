"""Which backward a node belongs to.

On a GPU, nodes run on a thread of autograd's that serves every caller in turn, and has none of their Python state. All
that tells them apart there is the id of the engine's task, which the caller is never given. So while several threads
run backward at once, each but the first has its root nodes report that id.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from repros.watch.blocks import Block
from repros.watch.events import BackwardStart, Checkpoint
from repros.watch.graph import nodes_from

_current_task = torch._C._current_graph_task_id


def in_backward() -> bool:
    return _current_task() != -1


@dataclass(eq=False)
class Caller:
    """An outermost backward, and the state of the thread that called it."""

    start: BackwardStart
    blocks: Sequence[Block]
    checkpoints: Sequence[Checkpoint]
    has_only_our_hooks: bool


class Callers:
    def __init__(self) -> None:
        self.running: list[Caller] = []
        self._by_task: dict[int | None, Caller] = {}  # under None, the one whose tasks do not report

    def current(self) -> Caller | None:
        if not self.running or (task := _current_task()) == -1:
            return None
        return self._by_task.get(task) or self._by_task.get(None) or next(reversed(self.running), None)

    @contextlib.contextmanager
    def task(self, caller: Caller | None, roots: Sequence[Any]) -> Iterator[None]:
        """Round each call of the engine for `caller`, inner ones too."""
        if caller is None:
            yield
            return
        tasks: list[int | None] = []
        handles = []

        def report(_: object) -> None:
            tasks.append(_current_task())
            self._by_task[_current_task()] = caller

        is_outermost = caller not in self.running
        self.running.append(caller)
        try:
            if is_outermost and self._by_task.setdefault(None, caller) is caller:
                tasks.append(None)
            elif self._by_task.get(None) is not caller:
                with torch._C.DisableTorchFunction():
                    handles = [node.register_prehook(report) for node in nodes_from(roots, stop_at=lambda _: True)]
            yield
        finally:
            self.running.remove(caller)
            for handle in handles:
                handle.remove()
            for task in tasks:
                self._by_task.pop(task, None)
