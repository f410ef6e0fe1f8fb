"""The training loop's landmarks: each backward, each optimizer's step, and the end of a step."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from repros.watch import compat, events, keys
from repros.watch.blocks import Block
from repros.watch.dispatch import Dispatch
from repros.watch.graph import mark_new_nodes, next_node_number, nodes_from, number_of
from repros.watch.hooks import Hooks
from repros.watch.memory import is_traced
from repros.watch.observers import Call, Patcher, as_hook, observed, relay
from repros.watch.running import Caller, in_backward
from repros.watch.runtime import COMPILED, Runtime
from repros.watch.threads import Threads

_OUT_OF_VIEW = (
    "Part of the graph was made before explain began, or on an older thread, so what it saved was not watched. "
    "Run the whole forward under the same watch."
)
_CALLS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__
_MOST_BACKWARDS = 64  # between two StepEnds: an optimizer may be built, and then never step
_SHOWS_COMPILED_AUTOGRAD, _TRACES_UNPACK_HOOKS = compat.torch_since("2.2"), compat.torch_since("2.7")


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _calls_hooks(kind: type[Optimizer]) -> bool:
    """In torch 2.1, the first torch.compile takes the hooks off every built-in optimizer."""
    step: Any = kind.step
    while step is not None and getattr(step, "__code__", None) is not _CALLS_HOOKS:
        step = getattr(step, "__wrapped__", None)
    return step is not None


class _Engine:
    """Every backward() and grad() ends here, under whatever name it was imported."""

    def __init__(self, engine: Any, run_backward: Any) -> None:
        self._engine, self.run_backward = engine, run_backward

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # by which Dynamo knows the engine
        return self._engine.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class Loop:
    def __init__(self, runtime: Runtime, dispatch: Dispatch, hooks: Hooks, threads: Threads) -> None:
        self._runtime, self._dispatch, self._hooks, self._threads = runtime, dispatch, hooks, threads
        self._began: tuple[int, int] | None = None  # the thread and its next node's number, until the first backward
        self._optimizer: type[Optimizer] | None = None  # the last one built
        self.scaling: set[int] = set()  # threads inside GradScaler.step, which ends the step itself
        self._backwards = 0  # since the last StepEnd

    def install(self, patcher: Patcher) -> None:
        self._began, self._optimizer, self._backwards = (threading.get_ident(), next_node_number()), None, 0
        self._hooks.saving_threads.clear()
        guard, variable = patcher.guard, torch.autograd.Variable
        engine: Any = variable._execution_engine
        patcher.replace(
            variable, "_execution_engine", _Engine(engine, observed(engine.run_backward, self._backward, guard))
        )
        patcher.observe(Optimizer, "__init__", lambda call: call.on_return(partial(self._built, call)))
        before = as_hook(self._before_step, guard, when_compiled=self._count_each_backward)
        patcher.stack.enter_context(register_optimizer_step_pre_hook(before))
        patcher.stack.enter_context(register_optimizer_step_post_hook(as_hook(self._after_step, guard)))

    def _built(self, call: Call) -> None:
        runtime, optimizer, frame = self._runtime, call.args[0], call.caller
        self._optimizer = type(optimizer)
        for block in runtime.own_blocks():
            block.steps.has_optimizer = True
        constructors = {getattr(vars(each).get("__init__"), "__code__", None) for each in type(optimizer).__mro__}
        while frame and frame.f_code in constructors:  # to the line that asked, even if the class is the user's own
            frame = frame.f_back
        runtime.emit(events.OptimizerBuilt(optimizer, runtime.here(frame)))
        if not in_backward():
            runtime.closely.start_anew()
            self._dispatch.set_keys()

    def _note_older_graph(self, roots: Sequence[Any]) -> None:
        """Nodes are numbered by thread, so this can be told only while one thread has done all the saving."""
        (thread, first), self._began = self._began or (0, 0), None
        alone = {threading.get_ident(), *self._hooks.saving_threads} == {thread}
        numbers = [number_of(node) for node in nodes_from(roots) if node.next_functions] if alone else []
        if len({each for each in numbers if first <= each < next_node_number()}) < len(numbers):
            self._runtime.note(_OUT_OF_VIEW)

    def _compiles_backward(self, call: Call, roots: Sequence[Any]) -> bool:
        compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
        if compiled_autograd is None or not _SHOWS_COMPILED_AUTOGRAD or not compiled_autograd.compiled_autograd_enabled:
            return False
        self._runtime.note(COMPILED)
        # It would compile our hooks without their version check. If that is going to fail, let it fail uncompiled.
        if _TRACES_UNPACK_HOOKS and self._hooks.any_is_stale(roots):
            call.enter(compiled_autograd._disable())
        return True

    def _backward(self, call: Call) -> None:
        runtime, roots = self._runtime, call.argument(0, "tensors")
        if runtime.is_tracing() or any(isinstance(each, Tensor) and is_traced(each) for each in roots):
            call.afterwards.append(partial(self._traced_backward_ended, call))
            return
        inside, blocks = (torch._C._current_autograd_node(), []) if in_backward() else (None, runtime.own_blocks())
        keeps_graph, accumulates = bool(call.argument(2, "keep_graph")), bool(call.argument(6, "accumulate_grad"))
        start = events.BackwardStart(roots, inside, keeps_graph, runtime.here(), accumulates, next_node_number())
        if blocks:
            self._note_older_graph(roots)
            runtime.can_use_tensors()  # for its note
        for block in blocks:
            block.steps.backward_began()
            block.steps_changed()
        call.afterwards.append(partial(self._backward_ended, call, start, blocks))
        call.enter(self._threads.watched())
        outermost = None
        if not in_backward():
            is_compiled, checkpoints = self._compiles_backward(call, roots), list(runtime.checkpoints.all)
            outermost = Caller(start, blocks, checkpoints, self._threads.has_only_our_hooks(), is_compiled)
        runtime.backwards.enter(start, outermost, call.afterwards)
        runtime.emit(start)
        call.afterwards.append(keys.restorer())
        self._dispatch.engine_caller = relay(call.caller).__code__
        self._dispatch.set_keys(starts_backward=True)

    def _traced_backward_ended(self, call: Call) -> None:
        if call.error is not None:
            for handler in self._runtime.handlers[events.TracedBackwardFailed]:
                handler(events.TracedBackwardFailed(call.error))

    def _backward_ended(self, call: Call, start: events.BackwardStart, blocks: list[Block]) -> None:
        runtime = self._runtime
        if call.error is None and call.argument(3, "create_graph") and runtime.closely.is_on:
            mark_new_nodes(start.roots, call.argument(1, "grad_tensors"), call.result, start.site)
        runtime.emit(events.BackwardEnd(start, call.error, call.result or ()))
        if not blocks:
            return
        if call.error is not None:
            runtime.reads.flush()
        if self._optimizer and not _calls_hooks(self._optimizer):
            self._optimizer = None
            for block in blocks:
                block.steps.has_optimizer = False
        self._backwards += 1
        if [block for block in blocks if block.steps.backward_ended()] or self._backwards >= _MOST_BACKWARDS:
            self._end_step()

    def _end_step(self) -> None:
        runtime, self._backwards = self._runtime, 0
        runtime.emit(events.StepEnd())
        runtime.reads.flush()
        runtime.flow.age()
        runtime.closely.step_ended()
        self._dispatch.set_keys()

    def _count_each_backward(self) -> None:
        """A compiled step calls no hooks."""
        for block in self._runtime.own_blocks():
            block.steps.optimizer_stepped()
            block.steps.has_optimizer = False

    def _before_step(self, optimizer: Optimizer, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self._runtime.emit(events.OptimizerStep(optimizer, any(map(callable, (*args[1:], kwargs.get("closure"))))))
        # Its many writes mostly come when nothing is saved. If it has a closure, the first save ends the skipping.
        if not self._hooks.holds_anything and not in_backward():
            self._dispatch.skip_writes(True)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not in_backward() and not self._runtime.is_tracing():
            self._dispatch.skip_writes(False)
            self._runtime.emit(events.OptimizerStepped(optimizer))
            if threading.get_ident() not in self.scaling:
                self.stepped()

    def stepped(self) -> None:
        """Or GradScaler has skipped the step."""
        blocks = self._runtime.own_blocks()
        if [block for block in blocks if block.steps.optimizer_stepped()]:
            self._end_step()
        for block in blocks:
            block.steps_changed()
