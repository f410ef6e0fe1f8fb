"""See writes and operations, as they pass the dispatcher."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from repros import compat
from repros.watch import keys, operators, wrapped_numbers
from repros.watch.backwards import in_backward
from repros.watch.core import Runtime
from repros.watch.events import Operation, Write
from repros.watch.graph import next_node_number
from repros.watch.memory import outside_transforms
from repros.watch.operators import Operator, tensors_in
from repros.watch.tracer import Tracer

_C: Any = torch._C
_excluding, _no_torch_function = _C._ExcludeDispatchKeyGuard, _C.DisableTorchFunction
_WRITES, _OPERATIONS = _C.DispatchKeySet(keys.WRITES), _C.DispatchKeySet(keys.OPERATIONS)
_is_transforming = _C._are_functorch_transforms_active
_DETACH = "aten::detach"


def _without(tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not any(tensor is each for each in others)] if others else tensors


class _PythonCalls(TorchFunctionMode):
    """Turns the watch of writes on for calls made from Python: by hooks and custom Functions in backward."""

    @compat.never_compile
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_on = keys.is_on(keys.WRITES)
        keys.switch(keys.WRITES, True)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            keys.switch(keys.WRITES, was_on)


class Dispatch:
    """A kernel stays registered for good, and is reached only on a thread that has its key on."""

    def __init__(self, runtime: Runtime, tracer: Tracer) -> None:
        self._runtime, self._thread = runtime, runtime.thread
        self._tracer, self._closely = tracer, runtime.closely
        self._on_write = runtime.events.handlers(Write)
        self._calls = _PythonCalls()
        self._lock = threading.RLock()
        self._known = {wrapped_numbers.NAME}
        self._for_operations: list[Operator] = []  # these kernels wait until they are first needed

    def learn_all(self) -> None:
        keys.prepare()
        wrapped_numbers.prepare()
        names = set(_C._dispatch_get_all_op_names())
        if new := names - self._known:
            self._learn([schema for schema in _C._jit_get_all_schemas() if operators.full_name(schema) in new])
            self._known |= names

    def learn(self, name: str) -> None:
        """Of an operator that may have been defined since, with all its overloads."""
        schemas = _C._jit_get_schemas_for_operator(name)
        self._learn([schema for schema in schemas if _C._dispatch_has_kernel(operators.full_name(schema))])

    def _learn(self, schemas: list[Any]) -> None:
        with self._lock:
            for schema in schemas:
                name = operators.full_name(schema)
                if name in self._known or schema.name.startswith("profiler::"):
                    continue
                self._known.add(name)
                operator = operators.describe(schema)
                if name != _DETACH and (operators.is_composite(name) or operators.is_view(operator)):
                    continue
                if operator.written:
                    keys.register(name, keys.WRITES, partial(self._writing, operator))
                self._for_operations.append(operator)
                if self._closely.is_needed:
                    self.prepare_operations()

    def prepare_operations(self) -> None:
        with self._lock:
            while self._for_operations:
                operator = self._for_operations.pop()
                name = operators.full_name(operator.schema)
                keys.register(name, keys.OPERATIONS, partial(self._detach if name == _DETACH else self._run, operator))

    def watch_operations(self, watchers: list[Callable[[Operation], None]]) -> None:
        thread = self._thread
        thread.watchers = watchers
        if watchers and self._for_operations:
            self.prepare_operations()
        is_forward = bool(thread.checkpoints) or not in_backward()
        keys.switch(keys.OPERATIONS, bool(watchers) or (self._closely.is_on and is_forward))

    @compat.never_compile
    def _writing(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        with _excluding(_WRITES), _no_torch_function():
            write = Write(operator, operator.targets(args, kwargs), next_node_number(), [], (args, kwargs))
            if _is_transforming():
                write.targets = list(map(outside_transforms, write.targets))
            for told in self._on_write:
                told(write)
            thread = self._thread
            outer, thread.writing = thread.writing, write
            try:
                return operator.call(args, kwargs)
            finally:
                thread.writing = outer
                for finish in write.afterwards:
                    finish()

    @contextlib.contextmanager
    def writing(self, operator: Operator, targets: list[Tensor]) -> Iterator[None]:
        """Round a write that is not an operator's."""
        write = Write(operator, targets, next_node_number(), [])
        with _no_torch_function():
            self._runtime.events.emit(write)
        try:
            yield
        finally:
            with _no_torch_function():
                for finish in write.afterwards:
                    finish()

    @compat.never_compile
    def _run(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        # A pure operator's inner writes fill only new tensors.
        with _excluding(keys.BOTH if operator.is_pure else _OPERATIONS), _no_torch_function():
            result, watchers = None, self._thread.watchers
            begun = self._tracer.before(operator, args, kwargs) if self._closely.is_on else None
            if not watchers and not self._closely.is_on:
                keys.switch(keys.OPERATIONS, False)
            try:
                result = operator.call(args, kwargs)
                return result
            finally:
                outputs = [result] if type(result) is Tensor else tensors_in([result])
                targets = operator.targets(args, kwargs) if operator.written else []
                if targets:
                    outputs = targets + _without(outputs, targets)
                if begun:
                    self._tracer.after(operator, begun, outputs)
                if watchers:
                    read = tensors_in([*args, *kwargs.values()] if kwargs else args)
                    operation = Operation(operator, _without(read, targets), outputs, targets, (args, kwargs))
                    for watcher in watchers:
                        watcher(operation)

    @compat.never_compile
    def _detach(self, operator: Operator, tensor: Tensor) -> Tensor:
        """The one view that is seen, and only by the flow."""
        with _excluding(_OPERATIONS), _no_torch_function():
            alias: Tensor = operator.call((tensor,), {})
        if self._closely.is_on:
            self._tracer.aliased("detach", tensor, alias)
        return alias

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        """Built-in nodes write only to gradients, so they run unwatched, at full speed."""
        with keys.switched(writes=False, operations=False):
            if self._is_on_top() or not self._on_write:
                yield
            else:
                with self._calls:
                    yield

    def _is_on_top(self) -> bool:
        depth = _C._len_torch_function_stack()
        return bool(depth) and _C._get_function_stack_at(depth - 1) is self._calls

    def as_in_forward(self) -> Callable[[], None]:
        """For a recomputation, which must run exactly as its forward did. Returns the way back."""
        was_on, on_top = keys.is_on(keys.WRITES), self._is_on_top()
        keys.switch(keys.WRITES, bool(self._on_write))
        if on_top:
            _C._pop_torch_function_stack()

        def restore() -> None:
            keys.switch(keys.WRITES, was_on)
            if on_top:
                _C._push_on_torch_function_stack(self._calls)

        return restore
