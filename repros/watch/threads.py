"""Hooks and dispatch keys belong to one thread, and only that thread can take them off again."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from repros import compat
from repros.base.errors import NoAnswer
from repros.watch import keys, patches
from repros.watch.backwards import in_backward
from repros.watch.blocks import Block
from repros.watch.core import Runtime
from repros.watch.events import Write
from repros.watch.hooks import Hooks, pop_hooks, push_hooks
from repros.watch.patches import Patch

_autograd: Any = torch._C._autograd
_TRANSFORMED = "A torch.func transform ran. It refuses saved-tensor hooks, so what it saved was not watched."


class Threads:
    def __init__(self, runtime: Runtime, hooks: Hooks) -> None:
        self._runtime, self._thread, self._hooks = runtime, runtime.thread, hooks
        # Held by each thread that has our hooks, which may be after the last block has ended.
        self.hook_patches = patches.Counted(
            lambda stack: patches.apply(stack, [*self._user_hooks(), *keys.for_python_dispatch()])
        )

    def _begin(self, stack: contextlib.ExitStack) -> None:
        thread = self._thread
        try:
            theirs = compat.innermost_hooks()
        except LookupError:
            raise NoAnswer(
                "This torch cannot watch saved-tensor hooks that began earlier. Enter explain() first."
            ) from None
        self.hook_patches.hold()
        stack.callback(self.hook_patches.release)
        push_hooks(*(self._hooks.wrap(*theirs) if theirs else self._hooks.own))
        thread.watched, thread.hooks, thread.pushed = True, [None] if theirs else [], []
        stack.callback(self._end)

    def _end(self) -> None:
        thread = self._thread
        if not thread.watched:  # the watch began on another thread, and is ending at the process's exit
            return
        if not thread.hooks_lifted:
            for _ in range(len(thread.pushed) + 1):
                pop_hooks()
            for pair in thread.pushed:  # they outlast the watch, as a fixture's do
                push_hooks(*pair)
        thread.pushed = []
        for leave in filter(None, reversed(thread.hooks)):  # in an old torch, a checkpoint that has raised stays open
            leave()
        self._hooks.wake()
        keys.switch(keys.WRITES, False)
        keys.switch(keys.OPERATIONS, bool(thread.watchers))
        thread.watched, thread.hooks, thread.hooks_lifted, thread.shed = False, [], False, None

    @contextlib.contextmanager
    def watched(self, blocks: Sequence[Block] = (), may_outlive: bool = False) -> Iterator[None]:
        """Watch this thread, on behalf of `blocks` too."""
        thread = self._thread
        with contextlib.ExitStack() as stack:
            if self._runtime.blocks and not in_backward():  # a thread of the engine inherits its caller's watch
                if not thread.watched:
                    self._begin(stack)
                    thread.shed = stack.close if may_outlive else None
                keys.switch(keys.WRITES, bool(self._runtime.events.handlers(Write)))
            thread.blocks = [*thread.blocks, *blocks]
            try:
                yield
            finally:
                thread.blocks = list((Counter(thread.blocks) - Counter(blocks)).elements())  # they may end in any order

    def has_only_our_hooks(self) -> bool:
        """Autograd gives a device's thread the hooks of the backward's caller, for one node at a time."""
        thread, caller = self._thread, self._runtime.served()
        has_ours = thread.watched or (caller is not None and caller.has_only_our_hooks)
        return has_ours and not thread.hooks and not thread.hooks_lifted

    def _lift(self) -> bool:
        """Take our own hooks off, unless the user's lie over them."""
        if not self.has_only_our_hooks() or not _autograd._saved_tensors_hooks_is_enabled():
            return False
        pop_hooks()
        self._thread.hooks_lifted = True
        return True

    def _restore(self) -> None:
        if self._thread.hooks_lifted:
            self._thread.hooks_lifted = False
            push_hooks(*self._hooks.own)

    def out_of_the_trace(self, aot_autograd: Any) -> Iterator[Patch]:
        """An old torch leaves hooks on while it traces a backward, and ours would change what the graph saves."""
        if hasattr(_autograd, "_saved_tensors_hooks_set_tracing"):
            return
        trace = aot_autograd.create_aot_dispatcher_function

        def trace_unhooked(*args: Any, **kwargs: Any) -> Any:
            has_lifted = self._lift()
            try:
                return trace(*args, **kwargs)
            finally:
                if has_lifted:
                    self._restore()

        yield aot_autograd, "create_aot_dispatcher_function", trace_unhooked

    def _user_hooks(self) -> Iterator[Patch]:
        runtime, thread, hooks = self._runtime, self._thread, self._hooks
        disable, enable = _autograd._saved_tensors_hooks_disable, _autograd._saved_tensors_hooks_enable

        def shed_if_outlived() -> None:
            if not runtime.blocks and thread.shed and not thread.hooks and not in_backward():
                thread.shed()

        def push(pack: Any, unpack: Any) -> None:
            shed_if_outlived()
            if runtime.blocks or thread.watched:
                hooks.push(pack, unpack)
            else:
                push_hooks(pack, unpack)

        def lift_and_disable(message: str, *args: Any, **kwargs: Any) -> None:  # torch.func refuses any hooks
            shed_if_outlived()
            if self._lift() and "torch.func" in message:
                runtime.note(_TRANSFORMED)
            disable(message, *args, **kwargs)

        def enable_and_restore() -> None:
            enable()
            self._restore()

        def pop() -> None:
            hooks.pop()

        yield _autograd, "_push_saved_tensors_default_hooks", compat.never_compile(push)
        yield _autograd, "_pop_saved_tensors_default_hooks", compat.never_compile(pop)
        yield _autograd, "_saved_tensors_hooks_disable", lift_and_disable
        yield _autograd, "_saved_tensors_hooks_enable", enable_and_restore

    def new_threads(self) -> Iterator[Patch]:
        """A pool's threads are watched task by task, so they may be older than a block, and keep nothing of it."""
        start, submit, submitting = threading.Thread.start, ThreadPoolExecutor.submit, set()

        def handed_over(work: Callable[..., Any]) -> Callable[..., Any]:
            blocks = self._runtime.concerned() if self._thread.blocks or in_backward() else []

            def work_watched(*args: Any, **kwargs: Any) -> Any:
                with self.watched(blocks, may_outlive=True):
                    return work(*args, **kwargs)

            return work_watched

        def start_watched(thread: threading.Thread) -> None:
            if threading.get_ident() not in submitting:
                run = handed_over(thread.run)

                def run_once() -> None:
                    vars(thread).pop("run", None)
                    run()

                vars(thread)["run"] = run_once
            start(thread)

        def submit_watched(pool: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            submitting.add(threading.get_ident())
            try:
                return submit(pool, handed_over(fn), *args, **kwargs)
            finally:
                submitting.discard(threading.get_ident())

        yield threading.Thread, "start", start_watched
        yield ThreadPoolExecutor, "submit", submit_watched
