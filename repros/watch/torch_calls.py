"""See the job's calls of torch's functions, and of what `torch.compile` has made.

These are the same in every release, where the operators beneath them are not. A `__torch_function__` mode shows them.
Dynamo would trace that, so it is off inside compiled code.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from repros.watch import compat
from repros.watch.events import CompiledCall, FunctionCall, TorchCall
from repros.watch.graph import next_node_number
from repros.watch.observers import Call, Patcher, observed, relay
from repros.watch.patches import replaced
from repros.watch.runtime import Runtime

_C: Any = torch._C
_ACCESSES: dict[str, Any] = {"__get__": "attribute", "__set__": "assignment", "__delete__": "deletion"}
# The attributes that give a tensor or change one.
_TOLD = {("attribute", each) for each in ("data", "T", "mT", "H", "mH", "real", "imag")}
_TOLD |= {("assignment", "data"), ("assignment", "requires_grad")}


class _Mode(TorchFunctionMode):
    def __init__(self, runtime: Runtime, patcher: Patcher) -> None:
        self._handlers, self._emit = runtime.handlers[TorchCall], patcher.guard(runtime.emit)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller, kwargs = sys._getframe().f_back, kwargs or {}
        if access := _ACCESSES.get(name := getattr(func, "__name__", ""), ""):
            name = getattr(func.__self__, "__name__", "")
        if not self._handlers or (access and (access, name) not in _TOLD):
            return relay(caller)(func, args, kwargs)
        call = TorchCall(func, name, args, kwargs, next_node_number(), [], access)
        with _C.DisableTorchFunction():
            self._emit(call)
        try:
            call.result = relay(caller)(func, args, kwargs)
        except Exception as error:
            call.error = error
            raise
        finally:
            with _C.DisableTorchFunction():
                while call.afterwards:
                    call.afterwards.pop()()
            call.error = None  # its traceback holds this frame
        return call.result


compat.skip_frames_of(_Mode.__torch_function__.__code__)


def _change_modes(change: Callable[[list[Any]], list[Any]]) -> None:
    """This thread's, of which the job's own may lie over ours or under it."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for mode in change(modes[::-1]):
        _C._push_on_torch_function_stack(mode)


def _take_off() -> list[tuple[int, _Mode]]:
    taken: list[tuple[int, _Mode]] = []

    def without_ours(modes: list[Any]) -> list[Any]:
        taken.extend((at, each) for at, each in enumerate(modes) if isinstance(each, _Mode))
        return [each for each in modes if not isinstance(each, _Mode)]

    _change_modes(without_ours)
    return taken


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    taken = _take_off()
    try:
        yield
    finally:
        for at, mode in taken:
            _change_modes(lambda modes: [*modes[:at], mode, *modes[at:]])  # noqa: B023


def install_calls(runtime: Runtime, patcher: Patcher) -> None:
    """For this thread."""
    _C._push_on_torch_function_stack(_Mode(runtime, patcher))
    patcher.stack.callback(_take_off)


def install_functions(runtime: Runtime, patcher: Patcher) -> None:
    def applying(call: Call) -> None:
        if not call.args[0].__module__.startswith("torch."):
            event = FunctionCall(call.args[0], call.args[1:], call.kwargs, [])

            def end() -> None:
                event.result, event.error = call.result, call.error
                while event.afterwards:
                    event.afterwards.pop()()

            call.afterwards.append(end)
            runtime.emit(event)

    original = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if compat.is_dynamo_tracing():  # it was looked up while it was ours, and kept
            return cls.apply(*args, **kwargs)
        return original.__get__(None, cls)(*args, **kwargs)

    stand_in = functools.update_wrapper(observed(apply, applying, patcher.guard), apply)
    own = patcher.stack.enter_context(contextlib.ExitStack())
    own.enter_context(replaced(torch.autograd.Function, "apply", classmethod(stand_in)))
    own.callback(runtime.before_compiling.remove, own.close)
    runtime.before_compiling.append(own.close)  # Dynamo knows only the original


def _module_of(function: Any) -> nn.Module | None:
    inner = inspect.unwrap(function, stop=inspect.ismethod)
    return next((each for each in (inner, getattr(inner, "__self__", None)) if isinstance(each, nn.Module)), None)


def install_compiled(runtime: Runtime, patcher: Patcher) -> None:
    def calling(module: nn.Module | None, call: Call) -> None:
        event = CompiledCall(module, (*call.args, *call.kwargs.values()), next_node_number(), [])

        def end() -> None:
            event.output = call.result
            while event.afterwards:
                event.afterwards.pop()()

        call.afterwards.append(end)
        runtime.emit(event)
        call.enter(_unseen())

    def wrap(call: Call) -> None:
        """A module's wrapper comes here again, with the module's method."""
        if inspect.isfunction(compiled := call.result) and call.args[0].callback:
            observer = functools.partial(calling, _module_of(call.argument(1, "fn")))
            call.result = functools.update_wrapper(observed(compiled, observer, patcher.guard), compiled)

    def patch(module: Any) -> None:
        patcher.observe(module._TorchDynamoContext, "__call__", lambda call: call.on_return(lambda: wrap(call)))

    patcher.after_import("torch._dynamo.eval_frame", patch)
