"""Stand in for the few torch and standard-library entry points that no hook or mode reaches.

Each stand-in calls the original, and each is removed when the watch ends.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from repros import compat
from repros.explainer.blocks import Block
from repros.explainer.hooks import TO_SAVE
from repros.explainer.memory import key_of, unobserved
from repros.explainer.modes import write_to

if TYPE_CHECKING:
    from repros.explainer.watch import Watch

Patch = tuple[Any, str, Any]  # the owner, the attribute and its stand-in
_autograd: Any = torch._C._autograd
push_hooks, pop_hooks = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks


def _user_hooks(watch: Watch) -> Iterator[Patch]:
    state = watch.state
    disable, enable = _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable

    def push(pack: Any, unpack: Any) -> None:
        block, frame = None, None
        if getattr(pack, "__module__", "") == "torch.utils.checkpoint":
            if "_recomputation_hook" not in pack.__qualname__:
                block = Block(state, state.here())
            elif state.thread.unpacking:
                block, frame = state.thread.unpacking[-1]
        push_hooks(*watch.hooks.wrap(pack, unpack, block))
        state.thread.hooks.append(block)
        if block is not None:
            block.enter(frame)

    def pop() -> None:
        pop_hooks()
        if state.thread.hooks and (block := state.thread.hooks.pop()):
            block.leave()

    def lift_and_disable(*args: Any, **kwargs: Any) -> None:  # torch.func refuses to run under any hooks
        thread = state.thread
        if thread.watched and not thread.hooks and not thread.hooks_lifted:
            pop_hooks()
            thread.hooks_lifted = True
        disable(*args, **kwargs)

    def enable_and_restore() -> None:
        enable()
        if state.thread.hooks_lifted:
            state.thread.hooks_lifted = False
            push_hooks(watch.hooks.pack, watch.hooks.unpack)

    yield _autograd, "_push_saved_tensors_default_hooks", compat.never_compile(push)
    yield _autograd, "_pop_saved_tensors_default_hooks", compat.never_compile(pop)
    yield _autograd, "_saved_tensors_hooks_disable", lift_and_disable
    yield _autograd, "_saved_tensors_hooks_enable", enable_and_restore


def _saved_objects(watch: Watch) -> Iterator[Patch]:
    """Where Python code reads saved tensors, it gets the objects that it would get unwatched."""
    unpack_all = vars(torch._C._FunctionBase)["saved_tensors"].__get__
    save_for_backward = BackwardCFunction.save_for_backward

    def announce(ctx: Any, *tensors: Tensor) -> None:
        setattr(ctx, TO_SAVE, list(map(id, tensors)))
        save_for_backward(ctx, *tensors)

    yield BackwardCFunction, "save_for_backward", compat.never_compile(announce)
    yield (
        BackwardCFunction,
        "saved_tensors",
        property(lambda ctx: tuple(watch.hooks.with_originals(lambda: unpack_all(ctx)))),
    )
    if keeper := compat.checkpoint_input_keeper():
        save_inputs, get_inputs = keeper.save_inputs, keeper.get_inputs

        def save(*args: Any) -> None:
            watch.state.thread.saving_inputs = True
            try:
                save_inputs(*args)
            finally:
                watch.state.thread.saving_inputs = False

        yield keeper, "save_inputs", save
        yield keeper, "get_inputs", lambda frame: watch.hooks.with_originals(lambda: get_inputs(frame))


def _reentrant_checkpoints(watch: Watch) -> Iterator[Patch]:
    forward: Any = CheckpointFunction.forward

    @functools.wraps(forward)
    def watched(ctx: Any, function: Any, preserve_rng_state: bool, *inputs: Any) -> Any:
        return forward(ctx, watch.reentrant.watch(function, inputs), preserve_rng_state, *inputs)

    yield CheckpointFunction, "forward", staticmethod(watched)


def _writes_without_operators(watch: Watch) -> Iterator[Patch]:
    state, ledger = watch.state, watch.state.ledger
    data: Any = Tensor.data
    resize: Any = torch.UntypedStorage.resize_

    def set_data(tensor: Tensor, values: Tensor) -> None:
        with unobserved():
            records = [saved for saved in ledger.on(key_of(tensor)) if saved.source_id == id(tensor)]
            writes = [(saved, write_to(state, tensor, "Tensor.data = ...")) for saved in records]
            hit = [(saved, write) for saved, write in writes if ledger.before_write(saved, tensor, write)]
        data.__set__(tensor, values)
        for saved, write in hit:
            with unobserved():
                ledger.move(saved, tensor)
                ledger.after_write(saved, write)

    def exposing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def expose(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with unobserved():
                ledger.expose(tensor)
            return method(tensor, *args, **kwargs)

        return compat.never_compile(expose)  # type: ignore[no-any-return]

    def resize_storage(storage: Any, size: int) -> Any:  # FSDP frees saved parameters, and fills them again
        for saved in ledger.on(storage._cdata):
            saved.unread = True
        return resize(storage, size)

    yield Tensor, "data", property(data.__get__, compat.never_compile(set_data))
    for name in ("numpy", "data_ptr", "__dlpack__"):
        yield Tensor, name, exposing(getattr(Tensor, name))
    yield torch.UntypedStorage, "resize_", resize_storage


def _broken_by_modes(watch: Watch) -> Iterator[Patch]:
    """Calls that fail under any dispatch mode, and so run without ours."""

    def unwatched(make: Callable[..., Any]) -> Any:
        @functools.wraps(make)
        def make_unwatched(*args: Any, **kwargs: Any) -> Any:
            with watch.modes.paused():
                return make(*args, **kwargs)

        return compat.never_compile(make_unwatched)

    # A mode gives each new tensor a plain Python object, which can then no longer become a subclass's.
    yield Tensor, "__new__", staticmethod(unwatched(Tensor.__new__))
    if not compat.torch_since("2.8"):
        yield Tensor, "as_subclass", unwatched(Tensor.as_subclass)
    for name in ("trace", "trace_module"):
        if name in vars(torch.jit):
            yield torch.jit, name, unwatched(getattr(torch.jit, name))


def _threads(watch: Watch) -> Iterator[Patch]:
    """Hooks and modes belong to one thread, so each new thread needs its own."""
    start = threading.Thread.start

    def start_watched(thread: threading.Thread) -> None:
        run = thread.run

        def run_watched() -> None:
            del thread.run
            with watch.on_this_thread():
                run()

        vars(thread)["run"] = run_watched
        start(thread)

    yield threading.Thread, "start", start_watched


class _Engine:
    """Every backward() and grad() ends here, under whatever name it was imported."""

    def __init__(self, watch: Watch) -> None:
        self._engine: Any = torch.autograd.Variable._execution_engine
        self.run_backward = functools.partial(watch.backward, self._engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


@contextlib.contextmanager
def _patched(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextlib.contextmanager
def installed(watch: Watch) -> Iterator[None]:
    groups = _user_hooks, _saved_objects, _reentrant_checkpoints, _writes_without_operators, _broken_by_modes, _threads
    with contextlib.ExitStack() as stack:
        stack.enter_context(_patched(torch.autograd.Variable, "_execution_engine", _Engine(watch)))
        for group in groups:
            for patch in group(watch):
                stack.enter_context(_patched(*patch))
        yield
