"""The job's own `autograd.Function`s: what they keep as attributes of `ctx`, and each backward."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from repros.watch.events import FunctionBackwardEnd, FunctionBackwardStart, KeptOnContext
from repros.watch.graph import in_function_forward
from repros.watch.hooks import Hooks
from repros.watch.observers import Call, Patcher
from repros.watch.operators import tensors_in
from repros.watch.runtime import Runtime
from repros.watch.sites import is_machinery

EVENTS = KeptOnContext, FunctionBackwardStart, FunctionBackwardEnd
_DEPTH, _LONGEST = 3, 256  # of the containers that are searched


def tensors_within(value: object, depth: int = _DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (tuple, list, dict)) and len(value) <= _LONGEST:
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_within(each, depth - 1)


class Functions:
    def __init__(self, runtime: Runtime, hooks: Hooks) -> None:
        self._runtime, self._hooks = runtime, hooks

    def install(self, patcher: Patcher) -> None:
        patcher.observe(BackwardCFunction, "__setattr__", self._setting)
        for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
            patcher.observe(BackwardCFunction, name, self._backward)

    def _setting(self, call: Call) -> None:
        ctx, name, value = call.args
        if call.caller and not is_machinery(call.caller) and in_function_forward() and not self._runtime.is_tracing():
            is_to_be_filled = isinstance(value, (list, dict)) and not value
            if is_to_be_filled or next(tensors_within(value), None) is not None:
                self._runtime.emit(KeptOnContext(ctx, name, self._hooks.record_kept(call.caller)))

    def _backward(self, call: Call) -> None:
        if not (ctx := call.args[0])._forward_cls.__module__.startswith("torch."):
            emit = self._runtime.emit
            call.afterwards.append(lambda: emit(FunctionBackwardEnd(ctx, tensors_in([call.result]), bool(call.error))))
            emit(FunctionBackwardStart(ctx, call.args[1:]))
