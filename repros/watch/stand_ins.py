"""Patches for saved objects, checkpoints, and the ways to memory that pass no operator."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from repros import compat
from repros.watch import keys, patches, sites
from repros.watch.checkpoints import Checkpoints
from repros.watch.core import Runtime
from repros.watch.dispatch import Dispatch
from repros.watch.events import Exposure, Gather, Registration, Release
from repros.watch.hooks import TO_SAVE, Hooks
from repros.watch.operators import Operator, tensors_in
from repros.watch.patches import Patch
from repros.watch.tracer import Tracer

_ASSIGNMENT = Operator("Tensor.data = ...", rebinds=True)
_FSDP_PARAMETERS = "torch.distributed.fsdp._fully_shard._fsdp_param", "torch.distributed._composable.fsdp._fsdp_param"
_launching: set[int] = set()  # threads inside a Triton launch, whose launcher takes each argument's address


def _saved_objects(runtime: Runtime, hooks: Hooks) -> Iterator[Patch]:
    """Where Python code reads saved tensors, it gets the objects that it would get unwatched."""
    unpack_all = vars(torch._C._FunctionBase)["saved_tensors"].__get__
    save_for_backward = BackwardCFunction.save_for_backward

    def announce(ctx: Any, *tensors: Tensor) -> None:
        hooks.python_has_saved = True
        setattr(ctx, TO_SAVE, list(map(id, tensors)))
        save_for_backward(ctx, *tensors)

    yield BackwardCFunction, "save_for_backward", compat.never_compile(announce)
    yield BackwardCFunction, "saved_tensors", property(lambda ctx: tuple(hooks.with_originals(lambda: unpack_all(ctx))))
    if keeper := compat.checkpoint_input_keeper():
        save_inputs, get_inputs = keeper.save_inputs, keeper.get_inputs

        def save(*args: Any) -> None:
            runtime.thread.saving_inputs = True
            try:
                save_inputs(*args)
            finally:
                runtime.thread.saving_inputs = False

        yield keeper, "save_inputs", save
        yield keeper, "get_inputs", lambda frame: hooks.with_originals(lambda: get_inputs(frame))


def _reentrant_checkpoints(checkpoints: Checkpoints) -> Iterator[Patch]:
    forward: Any = CheckpointFunction.forward

    @functools.wraps(forward)
    def watched(ctx: Any, function: Any, preserve_rng_state: bool, *inputs: Any) -> Any:
        return forward(ctx, checkpoints.reentrant(function, inputs), preserve_rng_state, *inputs)

    yield CheckpointFunction, "forward", staticmethod(watched)


def _memory(runtime: Runtime, dispatch: Dispatch, tracer: Tracer) -> Iterator[Patch]:
    data: Any = Tensor.data
    resize: Any = torch.UntypedStorage.resize_
    on_exposure = runtime.events.handlers(Exposure)

    def get_data(tensor: Tensor) -> Tensor:
        alias: Tensor = data.__get__(tensor)
        if runtime.closely.is_on:
            tracer.aliased("data", tensor, alias)
        return alias

    def set_data(tensor: Tensor, values: Tensor) -> None:
        with dispatch.writing(_ASSIGNMENT, [tensor]):
            data.__set__(tensor, values)
        tracer.rewrapped(values, tensor)

    def exposing(method: Callable[..., Any]) -> Any:
        @functools.wraps(method)
        def expose(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if on_exposure and threading.get_ident() not in _launching:
                with torch._C.DisableTorchFunction():
                    runtime.events.emit(Exposure(tensor))
            if runtime.closely.is_on and method.__name__ == "numpy":
                tracer.aliased("numpy", tensor, None)
            return method(tensor, *args, **kwargs)

        return compat.never_compile(expose)

    def resize_storage(storage: Any, size: int) -> Any:
        if size < storage.nbytes():
            runtime.events.emit(Release(storage._cdata))
        return resize(storage, size)

    yield Tensor, "data", property(compat.never_compile(get_data), compat.never_compile(set_data))
    for name in ("numpy", "data_ptr", "__dlpack__"):
        yield Tensor, name, exposing(getattr(Tensor, name))
    for owner in (torch, torch.utils.dlpack):
        yield owner, "to_dlpack", exposing(owner.to_dlpack)
    yield torch.UntypedStorage, "resize_", resize_storage


def _triton(dispatch: Dispatch, kernels: Any) -> Iterator[Patch]:
    @compat.never_compile
    def launch(kernel: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in _launching:
            return run(*args, **kwargs)
        operator = Operator(f"Triton kernel {kernel.fn.__name__}", is_opaque=True)
        arguments = [*args, *kwargs.values()]
        # Descriptors and reinterpreted tensors keep theirs in `base`.
        targets = tensors_in([each if isinstance(each, Tensor) else getattr(each, "base", each) for each in arguments])
        _launching.add(thread)
        try:
            # The interpreter copies every argument back, with operators.
            with dispatch.writing(operator, targets), keys.switched(writes=False, operations=False):
                return run(*args, **kwargs)
        finally:
            _launching.discard(thread)

    if run := getattr(kernels, "run", None):

        @functools.wraps(run)
        def run_watched(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            return launch(kernel, functools.partial(run, kernel), *args, **kwargs)

        yield kernels, "run", compat.never_compile(run_watched)
    else:  # in older releases each kernel has a `run` of its own
        on_grid = kernels.__getitem__
        yield kernels, "__getitem__", lambda kernel, grid: functools.partial(launch, kernel, on_grid(kernel, grid))


def _fsdp(runtime: Runtime, module: Any) -> Iterator[Patch]:
    to_unsharded = module.FSDPParam.to_unsharded

    def gathered(parameter: Any) -> None:
        to_unsharded(parameter)
        with torch._C.DisableTorchFunction():
            runtime.events.emit(Gather(parameter._unsharded_param, parameter.sharded_param))

    yield module.FSDPParam, "to_unsharded", compat.never_compile(gathered)


def _new_operators(dispatch: Dispatch) -> Iterator[Patch]:
    """Python's handle on an operator is made when it is first used, and again when it gains an overload."""
    packet = torch._ops.OpOverloadPacket
    initialise = packet.__init__

    def made(self: Any, qualified_op_name: str, *args: Any, **kwargs: Any) -> None:
        initialise(self, qualified_op_name, *args, **kwargs)
        if not qualified_op_name.startswith("aten::"):
            dispatch.learn(qualified_op_name)

    yield packet, "__init__", compat.never_compile(made)


def _subclass_constructor(tracer: Tracer) -> Iterator[Patch]:
    """A tensor that a kernel of ours has seen has a plain Python object, which can no longer become a subclass's."""

    def unwatched(make: Any) -> Any:
        @functools.wraps(make)
        def make_unwatched(*args: Any, **kwargs: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(keys.BOTH):
                made = make(*args, **kwargs)
            tracer.rewrapped(args[1] if len(args) > 1 else None, made)
            return made

        return staticmethod(compat.never_compile(make_unwatched))

    for name in ("__new__", "_make_subclass"):
        yield Tensor, name, unwatched(getattr(Tensor, name))


def _registrations(stack: contextlib.ExitStack, runtime: Runtime) -> None:
    handlers, registry = runtime.events.handlers(Registration), nn.modules.module

    def registering(module: nn.Module, name: str, value: object) -> None:
        if not compat.is_compiling():
            sites.modules[id(module)] = module
            if isinstance(value, nn.Module | nn.Parameter):
                sites.note_addition(module, name, runtime.here())
            for handler in handlers:
                handler(Registration(module, name, value))

    stack.enter_context(registry.register_module_module_registration_hook(registering))
    stack.enter_context(registry.register_module_parameter_registration_hook(registering))
    stack.enter_context(registry.register_module_buffer_registration_hook(registering))


def install(
    stack: contextlib.ExitStack,
    runtime: Runtime,
    dispatch: Dispatch,
    checkpoints: Checkpoints,
    hooks: Hooks,
    tracer: Tracer,
) -> None:
    patches.apply(stack, _saved_objects(runtime, hooks))
    patches.apply(stack, _reentrant_checkpoints(checkpoints))
    patches.apply(stack, _memory(runtime, dispatch, tracer))
    patches.apply(stack, _new_operators(dispatch))
    patches.apply(stack, _subclass_constructor(tracer))
    patches.apply_on_import(stack, "triton.runtime.jit", lambda module: _triton(dispatch, module.JITFunction))
    patches.apply_on_import(stack, "triton.runtime.interpreter", lambda it: _triton(dispatch, it.InterpretedFunction))
    for name in _FSDP_PARAMETERS:
        patches.apply_on_import(stack, name, functools.partial(_fsdp, runtime))
    _registrations(stack, runtime)
