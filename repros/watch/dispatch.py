"""See writes and operations, as they pass the dispatcher."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import has_torch_function

from repros.watch import compat, keys, operators, wrapped_numbers
from repros.watch.events import Operation, Write
from repros.watch.gradient_hooks import GradientHooks
from repros.watch.graph import next_node_number
from repros.watch.memory import outside_transforms, unobserved
from repros.watch.observers import Call, Patcher, relay
from repros.watch.operators import Operator, tensors_in
from repros.watch.recorder import Begun, FlowRecorder
from repros.watch.running import in_backward
from repros.watch.runtime import Runtime

_C: Any = torch._C
_excluding, _no_torch_function = _C._ExcludeDispatchKeyGuard, _C.DisableTorchFunction
_WRITES, _OPERATIONS = _C.DispatchKeySet(keys.WRITES), _C.DispatchKeySet(keys.OPERATIONS)
_is_transforming, _jit_tracing_state = _C._are_functorch_transforms_active, _C._get_tracing_state
_DETACH = "aten::detach"
_Arguments = tuple[Sequence[Any], dict[str, Any]]


def _without(tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not any(tensor is each for each in others)] if others else tensors


def _try_unguarded_calls() -> None:
    """What kernels and hooks call outside a guard. If torch has changed one, the watch had better not start."""
    operator = operators.describe(_C._get_schema("aten::mul_", "Tensor"))
    with unobserved():
        tensor = torch.ones(1, device="cpu")
        operator.function_for([tensor, 1])(tensor, 1)
        wrapped_numbers.call(operator.schema, tensor, 1)
        compat.dispatch_key_of(tensor.device)
        torch.UntypedStorage._free_weak_ref(tensor.untyped_storage()._weak_ref())
    _jit_tracing_state()


def _call(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None) -> Any:
    """`__torch_function__` must not see the call a second time. Otherwise it stays on, as custom operators need."""
    given = args if args and not (kwargs or operator.takes_lists) else [None, *tensors_in([*args, *kwargs.values()])]
    if has_torch_function(given):
        with _no_torch_function():
            return relay(caller)(operator.function_for(args), args, kwargs)
    return relay(caller)(operator.function_for(args), args, kwargs)


class _PerThread(threading.local):
    watchers: Sequence[Callable[[Operation], object]] = ()  # of the checkpoints that are running
    writing: Write | None = None
    skips_writes = False  # until something is saved


class Dispatch:
    """A kernel stays registered for good, and is reached only on a thread that has its key on."""

    def __init__(self, runtime: Runtime, recorder: FlowRecorder) -> None:
        self._runtime, self._recorder, self._closely = runtime, recorder, runtime.closely
        self._on_write, self._on_operation = runtime.handlers[Write], runtime.handlers[Operation]
        self.thread, self.gradient_hooks = _PerThread(), GradientHooks()
        self.has_compiled = False  # compiled code is guarded by the keys, so from then on they change less often
        self.engine_caller: CodeType | None = None  # of the frame that calls autograd's engine
        self._lock = threading.RLock()
        self._known = {wrapped_numbers.NAME}
        self._for_operations: list[Operator] = []  # these kernels wait until they are first needed
        guard = runtime.guard
        self._tell_of_write, self._aliased = guard(self._begin_write), guard(recorder.aliased)
        self._before, self._after = guard(self._begin_operation), guard(self._end_operation)

    def install(self, patcher: Patcher) -> None:
        keys.prepare()
        try:
            _try_unguarded_calls()
        finally:
            unobserved.end_all()
        names = set(_C._dispatch_get_all_op_names())
        if new := names - self._known:
            self._learn([schema for schema in _C._jit_get_all_schemas() if operators.full_name(schema) in new])
            self._known |= names
        self.gradient_hooks.install(patcher)
        for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():  # the engine puts the keys back
            patcher.observe(BackwardCFunction, name, lambda _: self.set_keys())
        patcher.observe(torch._ops.OpOverloadPacket, "__init__", self._learn_later_operator)
        for name in ("__new__", "_make_subclass"):
            Patcher(patcher.stack, self._runtime.upkeep).observe(Tensor, name, self._making_a_subclass)

    def _learn_later_operator(self, call: Call) -> None:
        """Python's handle on an operator is made when it is first used, and again when it gains an overload."""
        if not (name := call.argument(1, "qualified_op_name")).startswith("aten::"):
            schemas = _C._jit_get_schemas_for_operator(name)
            self._learn([schema for schema in schemas if _C._dispatch_has_kernel(operators.full_name(schema))])

    def _making_a_subclass(self, call: Call) -> None:
        """A tensor that a kernel of ours has seen has a plain Python object, which cannot become a subclass's."""
        if self._closely.is_on:
            call.on_return(lambda: self._recorder.rewrapped(call.argument(1, "data"), call.result))
        call.afterwards.append(keys.switch_off())

    def _learn(self, schemas: list[Any]) -> None:
        with self._lock:
            for schema in schemas:
                name = operators.full_name(schema)
                if name in self._known or schema.name.startswith("profiler::"):
                    continue
                operator = operators.describe(schema)
                if name == _DETACH or not (operators.is_composite(name) or operators.is_view(operator)):
                    if operator.written:
                        keys.register(name, keys.WRITES, partial(self._write, operator))
                    self._for_operations.append(operator)
                self._known.add(name)
            if keys.is_on(keys.OPERATIONS):
                self._register_operations()

    def _register_operations(self) -> None:
        with self._lock:
            while self._for_operations:
                name = operators.full_name((operator := self._for_operations[-1]).schema)
                keys.register(name, keys.OPERATIONS, partial(self._detach if name == _DETACH else self._run, operator))
                self._for_operations.pop()

    def set_keys(self, starts_backward: bool = False) -> None:
        """Turn each of this thread's keys on or off, as it is needed now."""
        runtime, thread = self._runtime, self.thread
        in_checkpoint, is_backward = bool(runtime.checkpoints.all), starts_backward or in_backward()
        writes = self._on_write and (is_backward or runtime.thread.is_watched) and not thread.skips_writes
        if starts_backward:  # built-in nodes run at full speed
            writes, operations = writes and self.gradient_hooks.may_exist, bool(self._on_operation)
        elif in_checkpoint:
            operations = bool(self._on_operation or thread.watchers or self._closely.is_on or self.has_compiled)
        else:
            operations = bool(self._on_operation or (self._closely.is_on and not is_backward))
        is_on = bool(runtime.blocks) and runtime.guard.is_on and not runtime.thread.is_under_a_tracer
        if is_on and operations and self._for_operations:
            self._register_operations()
        keys.switch(keys.WRITES, is_on and bool(writes))
        keys.switch(keys.OPERATIONS, is_on and operations)

    def skip_writes(self, skips: bool) -> None:
        self.thread.skips_writes = skips and not self.has_compiled
        self.set_keys()

    def _begin_write(self, operator: Operator, call: _Arguments) -> Write | None:
        if not self._on_write:  # the watch has ended, on another thread
            keys.switch(keys.WRITES, False)
        if _jit_tracing_state() and self._runtime.is_tracing():  # under other tracers the keys are off
            return None
        write = Write(operator, operator.targets(*call), next_node_number(), [], call)
        if _is_transforming():
            write.targets = list(map(outside_transforms, write.targets))
        for handler in self._on_write:
            handler(write)
        return write

    def _begin_operation(self, operator: Operator, call: _Arguments) -> Begun | None:
        in_checkpoint = bool(self._runtime.checkpoints.all)
        if self._closely.is_on and (in_checkpoint or not in_backward()):
            return self._recorder.before(operator, *call)
        if not (in_checkpoint or self._on_operation):  # the close watch has paused or ended
            keys.switch(keys.OPERATIONS, False)
        return None

    def _end_operation(self, operator: Operator, call: _Arguments, begun: Begun | None, result: object) -> None:
        args, kwargs = call
        outputs = [result] if type(result) is Tensor else tensors_in([result])
        targets = operator.targets(args, kwargs) if operator.written else []
        if targets:
            outputs = targets + _without(outputs, targets)
        if begun:
            self._recorder.after(operator, begun, outputs)
        if (watchers := [*self.thread.watchers, *self._on_operation]) and not _jit_tracing_state():
            read = tensors_in([*args, *kwargs.values()] if kwargs else args)
            operation = Operation(operator, _without(read, targets), outputs, targets, call)
            for watcher in watchers:
                watcher(operation)

    # The kernels. All that they do but call the operator is guarded.

    @compat.never_compile
    def _write(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        with _excluding(_WRITES):
            if caller is None or caller.f_code is self.engine_caller:  # a built-in node, which writes only to gradients
                return _call(operator, args, kwargs, caller)
            with _no_torch_function():
                thread, write = self.thread, self._tell_of_write(operator, (args, kwargs))
            outer, thread.writing = thread.writing, write
            try:
                return _call(operator, args, kwargs, caller)
            finally:
                thread.writing = outer
                for finish in write.afterwards if write else ():
                    with _no_torch_function():
                        finish()

    @compat.never_compile
    def _run(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        # A pure operator's inner writes fill only new tensors.
        with _excluding(keys.BOTH if operator.is_pure else _OPERATIONS):
            with _no_torch_function():
                result, begun = None, self._before(operator, (args, kwargs))
            try:
                result = _call(operator, args, kwargs, sys._getframe().f_back)
                return result
            finally:
                with _no_torch_function():
                    self._after(operator, (args, kwargs), begun, result)

    @compat.never_compile
    def _detach(self, operator: Operator, tensor: Tensor) -> Tensor:
        """The one view that is seen, and only by the flow."""
        with _no_torch_function():
            with _excluding(_OPERATIONS):
                alias: Tensor = operator.function_for(())(tensor)
            if self._closely.is_on:
                self._aliased("detach", tensor, alias)
        return alias
