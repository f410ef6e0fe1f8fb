"""Put each thread under the watch. Its hooks and dispatch keys are its own, and only it can take them off again."""

from __future__ import annotations

import _thread
import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint

from repros.watch import compat, keys, patches
from repros.watch.blocks import Block
from repros.watch.checkpoints import Checkpoints, Pairing
from repros.watch.dispatch import Dispatch
from repros.watch.events import Checkpoint
from repros.watch.graph import next_node_number
from repros.watch.hooks import Hooks
from repros.watch.observers import Call, Patcher, observed
from repros.watch.running import in_backward
from repros.watch.runtime import Runtime
from repros.watch.sites import callers, is_machinery

_autograd: Any = torch._C._autograd
_push, _pop = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks
_are_hooks_allowed = _autograd._saved_tensors_hooks_is_enabled
_CHECKPOINT = inspect.unwrap(torch.utils.checkpoint.checkpoint).__code__
_TRANSFORMED = "A torch.func transform ran. It refuses saved-tensor hooks, so what it saved was not watched."
_DISABLERS = "torch.autograd.graph", "contextlib"
_DISABLED = "A forward ran under disable_saved_tensors_hooks, so what it saved was not watched."
_OLDER_THREAD = (
    "A thread that began before explain ran a backward. Its forward passes and its writes were not watched. "
    "Start it inside the block, or enter explain() on it."
)
_GRAPH_HOOKS = "Saved-tensor hooks that are fx graphs were in force, and what they saved was not watched."
_EARLIER_HOOKS = (
    "Saved-tensor hooks began before the watch, and this torch cannot show them, so what was saved was not watched. "
    "Enter explain() first."
)


@dataclass
class _Pushed:
    """A pair of hooks that lies over ours."""

    pair: tuple[Any, ...]
    end_checkpoint: Callable[[], object] | None = None  # if they are a non-reentrant checkpoint's


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.pushed: list[_Pushed] = []
        self.is_lifted = False  # our own hooks are off for now
        self.end_watch: Callable[[], None] | None = None  # for a thread that may outlive every block
        self.is_submitting = False
        self.disabled_at: int | None = None  # the next node's number, when the job forbade hooks


class Threads:
    def __init__(self, runtime: Runtime, dispatch: Dispatch, hooks: Hooks, checkpoints: Checkpoints) -> None:
        self._runtime, self._dispatch, self._hooks, self._checkpoints = runtime, dispatch, hooks, checkpoints
        self._thread = _PerThread()
        # Held by each thread that has our hooks, which may be after the last block has ended.
        self._hook_patches = patches.Counted(lambda stack: self._patch_hooks(Patcher(stack, runtime.upkeep)))
        hooks.on_save_outside_blocks = self._end_if_outlived

    def install(self, patcher: Patcher) -> None:
        patcher.stack.enter_context(self._hook_patches.held())
        patcher.observe(threading.Thread, "start", self._starting)
        patcher.observe(_thread, "start_new_thread", self._starting_bare)
        patcher.observe(ThreadPoolExecutor, "submit", self._submitting)

    @contextlib.contextmanager
    def watched(self, blocks: Sequence[Block] = (), may_outlive: bool = False) -> Iterator[None]:
        """Watch this thread, on behalf of `blocks` too."""
        state = self._runtime.thread
        with contextlib.ExitStack() as stack:
            if self._runtime.blocks and not state.is_watched and not in_backward():  # the engine's inherit the watch
                if not (blocks or may_outlive) and next_node_number():  # for its backward, and it has run a forward
                    self._runtime.note(_OLDER_THREAD)
                self._begin(stack)
                self._thread.end_watch = stack.close if may_outlive else None
            state.blocks = [*state.blocks, *blocks]
            try:
                yield
            finally:
                state.blocks = list((Counter(state.blocks) - Counter(blocks)).elements())  # they may end in any order

    def _begin(self, stack: contextlib.ExitStack) -> None:
        thread, earlier = self._thread, list[tuple[Any, Any]]()
        stack.enter_context(self._hook_patches.held())
        try:
            while pair := compat.innermost_hooks():
                earlier.insert(0, pair)
                _pop()
        except LookupError:
            self._runtime.note(_EARLIER_HOOKS)
            return
        self._runtime.thread.is_watched, thread.is_lifted, thread.pushed = True, True, []
        stack.callback(self._end)
        self._restore()
        for pair in earlier:
            _push(*self._hooks.wrap(*pair))
            thread.pushed.append(_Pushed(pair))
        self._dispatch.set_keys()

    def _end(self) -> None:
        thread, state = self._thread, self._runtime.thread
        if not state.is_watched:  # the watch began on another thread, and is ending at the process's exit
            return
        pushed, thread.pushed = thread.pushed, []
        if not thread.is_lifted:
            for _ in range(len(pushed) + 1):
                _pop()
            for each in pushed:  # they outlast the watch, as a fixture's do
                _push(*each.pair)
        for each in reversed(pushed):  # in an old torch, a checkpoint that has raised stays open
            if each.end_checkpoint:
                each.end_checkpoint()
        state.is_watched = thread.is_lifted = self._dispatch.thread.skips_writes = False
        thread.end_watch = None
        keys.switch_off()

    def _end_if_outlived(self) -> None:
        if not self._runtime.blocks and self._thread.end_watch and not self._thread.pushed and not in_backward():
            self._thread.end_watch()

    def has_user_hooks(self) -> bool:
        return any(each.end_checkpoint is None for each in self._thread.pushed)

    def has_only_our_hooks(self) -> bool:
        """Autograd gives a device's thread the hooks of the backward's caller, for one node at a time."""
        thread, caller = self._thread, self._runtime.backwards.served()
        has_ours = self._runtime.thread.is_watched or (caller is not None and caller.has_only_our_hooks)
        return has_ours and not thread.pushed and not thread.is_lifted

    def _lift(self) -> bool:
        """Take our own hooks off, unless the user's lie over them."""
        if not self.has_only_our_hooks() or not _are_hooks_allowed():
            return False
        _pop()
        self._thread.is_lifted = True
        return True

    def _restore(self) -> None:
        if self._thread.is_lifted and _are_hooks_allowed() and not self._runtime.thread.is_under_a_tracer:
            _push(*self._hooks.own)
            self._thread.is_lifted = False

    def step_aside(self, undo: list[Callable[[], object]]) -> None:
        """Leave this thread as it would be unwatched, for a tracer. The way back is added to `undo`."""
        if self._lift():
            undo.append(self._restore)
        undo += [keys.switch_off(), partial(setattr, self._runtime.thread, "is_under_a_tracer", False)]
        self._runtime.thread.is_under_a_tracer = True

    def _patch_hooks(self, patcher: Patcher) -> None:
        patcher.observe(_autograd, "_push_saved_tensors_default_hooks", self._pushing)
        patcher.observe(_autograd, "_pop_saved_tensors_default_hooks", lambda call: call.on_return(self._popped))
        patcher.observe(_autograd, "_saved_tensors_hooks_disable", self._disabling)
        patcher.observe(_autograd, "_saved_tensors_hooks_enable", lambda call: call.on_return(self._enabled))
        patcher.observe(torch._ops, "key_extractor", _hide_our_keys)

    def _pushing(self, call: Call) -> None:
        runtime = self._runtime
        self._end_if_outlived()
        if runtime.blocks or runtime.thread.is_watched:
            call.on_return(partial(self._thread.pushed.append, pushed := _Pushed(call.args)))
            if isinstance(call.args[0], torch.fx.GraphModule):  # the compiler inlines these, unless they are wrapped
                runtime.note(_GRAPH_HOOKS)
            elif not runtime.thread.is_under_a_tracer:
                runtime.guard(self._wrap)(call, pushed)

    def _wrap(self, call: Call, pushed: _Pushed) -> None:
        """The user's hooks, or those by which a non-reentrant checkpoint's forward or recomputation begins."""
        (pack, unpack), pairing, unpacker = call.args, None, None
        if getattr(pack, "__module__", "") == "torch.utils.checkpoint":
            if "_recomputation_hook" not in pack.__qualname__:
                pairing = Pairing(Checkpoint(self._runtime.here(), reentrant=False))
            elif (unpacking := self._hooks.thread.unpacking) and unpacking[-1][0]:
                pairing, unpacker = unpacking[-1]
        call.args = self._hooks.wrap(pack, unpack, pairing, pairing.saves() if pairing and unpacker else None)
        if pairing:
            enter = partial(self._checkpoints.enter, pairing.checkpoint, bool(unpacker), unpacker or _CHECKPOINT)
            call.on_return(lambda: setattr(pushed, "end_checkpoint", enter()))

    def _popped(self) -> None:
        if self._thread.pushed and (end_checkpoint := self._thread.pushed.pop().end_checkpoint):
            end_checkpoint()

    def _disabling(self, call: Call) -> None:
        """torch.func refuses any hooks."""
        self._end_if_outlived()
        if not self._lift():
            return
        if "torch.func" in call.argument(0, "error_message"):
            self._runtime.note(_TRANSFORMED)
        elif not is_machinery(
            next(each for each in callers(call.caller) if each.f_globals.get("__name__") not in _DISABLERS)
        ):
            self._thread.disabled_at = next_node_number()

    def _enabled(self) -> None:
        disabled_at, self._thread.disabled_at = self._thread.disabled_at, None
        if disabled_at not in (None, next_node_number()):
            self._runtime.note(_DISABLED)
        self._restore()

    def _handed_over(self, work: Callable[..., Any]) -> Any:
        runtime = self._runtime
        if self._dispatch.thread.skips_writes:  # the other thread may save
            self._dispatch.skip_writes(False)
        blocks = runtime.own_blocks() if runtime.thread.blocks or in_backward() else []
        return observed(work, lambda call: call.enter(self.watched(blocks, may_outlive=True)), runtime.guard)

    def _starting(self, call: Call) -> None:
        thread = call.args[0]
        own = {name: value for name, value in vars(thread).items() if name == "run"}

        def run_once(run: Callable[[], None]) -> None:
            vars(thread).pop("run", None)
            vars(thread).update(own)
            run()

        if not self._thread.is_submitting:
            vars(thread)["run"] = partial(run_once, self._handed_over(thread.run))

    def _starting_bare(self, call: Call) -> None:
        if call.args and callable(call.args[0]):
            call.args = self._handed_over(call.args[0]), *call.args[1:]

    def _submitting(self, call: Call) -> None:
        """A pool's threads are watched task by task, so they may be older than a block, and keep nothing of it."""
        if len(call.args) > 1:
            call.afterwards.append(partial(setattr, self._thread, "is_submitting", False))
            self._thread.is_submitting = True
            call.args = call.args[0], self._handed_over(call.args[1]), *call.args[2:]


def _hide_our_keys(call: Call) -> None:
    """Higher-order operators, such as torch.cond, are dispatched in Python, by a table that has no fallthrough."""
    call.on_return(lambda: setattr(call, "result", call.result - keys.BOTH))
