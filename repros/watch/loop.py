"""The training loop's landmarks: each backward, each optimizer's step, and the end of a step."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from repros import compat
from repros.watch import keys, patches
from repros.watch.backwards import Caller, in_backward
from repros.watch.blocks import Block
from repros.watch.core import Runtime
from repros.watch.dispatch import Dispatch
from repros.watch.events import BackwardEnd, BackwardStart, OptimizerBuilt, OptimizerStep, OptimizerStepped, StepEnd
from repros.watch.graph import mark_new_nodes, next_node_number, nodes_from
from repros.watch.hooks import Hooks
from repros.watch.sites import Site
from repros.watch.threads import Threads

_OUT_OF_VIEW = (
    "Part of the graph was made before explain began, or on an older thread, so what it saved was not watched. "
    "Run the whole forward under the same watch."
)


_CALLS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__
_MOST_BACKWARDS = 64  # between two StepEnds: an optimizer may be built, and then never step


def _calls_hooks(kind: type[Optimizer]) -> bool:
    """In torch 2.1, the first torch.compile takes the hooks off every built-in optimizer."""
    step: Any = kind.step
    while step is not None and getattr(step, "__code__", None) is not _CALLS_HOOKS:
        step = getattr(step, "__wrapped__", None)
    return step is not None


def _builder(runtime: Runtime, kind: type[Optimizer]) -> Site | None:
    """The line that asked for it, even if the class is the user's own."""
    own = {getattr(vars(each).get("__init__"), "__code__", None) for each in kind.__mro__}
    frame: Any = sys._getframe(1)
    while frame.f_code in own and frame.f_back:
        frame = frame.f_back
    return runtime.here(frame)


class _Engine:
    """Every backward() and grad() ends here, under whatever name it was imported."""

    def __init__(self, through: Callable[..., Any]) -> None:
        self._engine: Any = torch.autograd.Variable._execution_engine
        self.run_backward = functools.partial(through, self._engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class Loop:
    def __init__(self, runtime: Runtime, dispatch: Dispatch, hooks: Hooks, threads: Threads) -> None:
        self._runtime, self._dispatch, self._hooks, self._threads = runtime, dispatch, hooks, threads
        self._began: tuple[int, int] | None = None  # the thread and its next node's number, until the first backward
        self._optimizer: type[Optimizer] | None = None  # the last one built
        self.scaling: set[int] = set()  # threads inside GradScaler.step, which ends the step itself
        self._backwards = 0  # since the last StepEnd

        def count_each_backward() -> bool:
            """A compiled step calls no hooks."""
            for block in runtime.concerned():
                block.steps.optimizer_stepped()
                block.steps.lose_optimizer()
            return True

        self._optimizer_compiled = compat.run_while_tracing(count_each_backward)

    def install(self, stack: contextlib.ExitStack) -> None:
        initialise = Optimizer.__init__

        @functools.wraps(initialise)
        def built(*args: Any, **kwargs: Any) -> None:
            initialise(*args, **kwargs)
            if not compat.is_compiling():
                self._optimizer = type(args[0])
                for block in self._runtime.concerned():
                    block.steps.has_optimizer = True
                self._runtime.events.emit(OptimizerBuilt(args[0], _builder(self._runtime, type(args[0]))))
                if not in_backward():
                    self._runtime.closely.start_anew()

        self._began = threading.get_ident(), next_node_number()
        self._optimizer, self._backwards = None, 0
        self._runtime.saving_threads.clear()
        engine = _Engine(self._backward)
        patches.apply(stack, [(torch.autograd.Variable, "_execution_engine", engine), (Optimizer, "__init__", built)])
        stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
        stack.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _note_older_graph(self, roots: Any) -> None:
        """Nodes are numbered by thread, so this can be told only while one thread has done all the saving."""
        (thread, first), self._began = self._began or (0, 0), None
        alone = {threading.get_ident(), *self._runtime.saving_threads} == {thread}
        if first and alone and any(node._sequence_nr() < first for node in nodes_from(roots) if node.next_functions):
            self._runtime.note(_OUT_OF_VIEW)

    def _backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        runtime, outermost = self._runtime, not in_backward()
        inside = None if outermost else torch._C._current_autograd_node()
        keeps_graph = bool(args[1:2] and args[1])
        accumulates = bool(args[5] if len(args) > 5 else kwargs.get("accumulate_grad"))
        start, error = BackwardStart(roots, inside, keeps_graph, runtime.here(), accumulates, next_node_number()), None
        # A compiler runs backward too, on tensors that have no values.
        blocks = runtime.concerned() if outermost and not compat.is_compiling() else []
        if blocks:
            self._note_older_graph(roots)
            runtime.is_capturing()
        for block in blocks:
            block.steps.backward_began()
            block.publish_steps()
        gradients = None
        try:
            with self._threads.watched(), self._running(start, blocks, outermost):
                with torch._C.DisableTorchFunction():
                    runtime.events.emit(start)
                with self._dispatch.in_backward():
                    gradients = run(roots, *args, **kwargs)
            if args[2:3] and args[2] and runtime.closely.is_on:  # create_graph
                with torch._C.DisableTorchFunction():
                    mark_new_nodes(roots, args[0], gradients, start.site)
            return gradients
        except BaseException as raised:
            error = raised
            raise
        finally:
            with torch._C.DisableTorchFunction():
                runtime.events.emit(BackwardEnd(start, error, gradients or ()))
            if error is not None and outermost:
                runtime.readings.settle()
            del error  # its traceback holds this frame
            if blocks:
                self._after_backward(blocks)

    @contextlib.contextmanager
    def _running(self, start: BackwardStart, blocks: list[Block], is_outermost: bool) -> Iterator[None]:
        runtime, thread = self._runtime, self._runtime.thread
        outer = thread.caller
        if is_outermost:
            thread.caller = Caller(start, blocks, list(thread.checkpoints), self._threads.has_only_our_hooks())
        runtime.running.append(start)
        try:
            with runtime.callers.task(thread.caller or runtime.callers.current(), start.roots):
                yield
        finally:
            runtime.running.remove(start)
            thread.caller = outer

    def _after_backward(self, blocks: list[Block]) -> None:
        if self._optimizer and not _calls_hooks(self._optimizer):
            self._optimizer = None
            for block in blocks:
                block.steps.lose_optimizer()
        self._backwards += 1
        if [block for block in blocks if block.steps.backward_ended()] or self._backwards >= _MOST_BACKWARDS:
            self._end_step()

    def _end_step(self) -> None:
        runtime, self._backwards = self._runtime, 0
        with torch._C.DisableTorchFunction():
            runtime.events.emit(StepEnd())
            runtime.readings.settle()
        runtime.flow.age()
        runtime.closely.step_ended()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if compat.is_compiling():
            self._optimizer_compiled()
            return
        with torch._C.DisableTorchFunction():
            self._runtime.events.emit(OptimizerStep(optimizer))
        # Its many writes mostly come when nothing is saved. A closure's first save wakes the watch again.
        if keys.is_on(keys.WRITES) and not self._hooks.holds_anything and not in_backward():
            keys.switch(keys.WRITES, False)
            self._hooks.resting.add(threading.get_ident())

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if compat.is_compiling() or in_backward():
            return
        self._hooks.wake()
        with torch._C.DisableTorchFunction():
            self._runtime.events.emit(OptimizerStepped(optimizer))
        if threading.get_ident() not in self.scaling:
            self.stepped()

    def stepped(self) -> None:
        """Or GradScaler has skipped the step."""
        blocks = self._runtime.concerned()
        if [block for block in blocks if block.steps.optimizer_stepped()]:
            self._end_step()
        for block in blocks:
            block.publish_steps()
