"""Put the parts of a watch together, and start and stop it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from repros import compat
from repros.errors import NoAnswer
from repros.explainer import overwritten, patches, replay
from repros.explainer.attributes import LostAttributes
from repros.explainer.findings import Explanation
from repros.explainer.hooks import Hooks
from repros.explainer.modes import Modes
from repros.explainer.reentrant import Reentrant
from repros.explainer.state import State, in_backward
from repros.messages import IN_PLACE


class Watch:
    def __init__(self) -> None:
        self.state = State()
        self.modes = Modes(self.state)
        self.lost = LostAttributes(self.state)
        self.hooks = Hooks(self.state, self.modes, self.lost)
        self.reentrant = Reentrant(self.state, self.modes, self.lost)

    @contextlib.contextmanager
    def on_this_thread(self, announce: bool = False) -> Iterator[None]:
        """`announce` also sets torch's global flags, by which old releases' compilers know of a mode."""
        thread = self.state.thread
        if thread.watched or in_backward():  # a thread of the engine inherits its caller's hooks and modes
            yield
            return
        try:
            theirs = compat.innermost_hooks()
        except LookupError:
            raise NoAnswer(
                "This torch cannot watch saved-tensor hooks that began earlier. Enter explain() first."
            ) from None
        with contextlib.ExitStack() as stack:
            ours = self.hooks.wrap(*theirs, None) if theirs else (self.hooks.pack, self.hooks.unpack)
            patches.push_hooks(*ours)
            stack.callback(patches.pop_hooks)
            if announce:
                stack.enter_context(self.modes.operators)
            else:
                torch._C._push_on_torch_dispatch_stack(self.modes.operators)
                stack.callback(compat.pop_dispatch_mode)
            thread.watched, thread.hooks = True, [None] * bool(theirs)
            stack.callback(setattr, thread, "watched", False)
            yield

    def backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        state, outermost = self.state, not in_backward()
        if outermost:
            state.backward_site = None
            state.backward_site, state.keeps_graph = state.here(), bool(args[1:2] and args[1])
        self.reentrant.began(torch._C._current_autograd_node())
        handles = replay.arm(state, roots)
        try:
            with self.on_this_thread(), self.modes.watching_python_only():
                return run(roots, *args, **kwargs)
        except AttributeError as error:
            self.lost.raised(error)
            raise
        except RuntimeError as error:
            self.reentrant.raised(error)
            if outermost and IN_PLACE in str(error) and not state.failed_version_check:
                overwritten.report_unwatched(state)
            raise
        finally:
            for handle in handles:
                handle.remove()
            if outermost:
                state.backward_site, state.thread.replay, state.failed_version_check = None, None, False
                state.ledger.sweep()
                self.lost.clear()


_active: list[Watch] = []


@contextlib.contextmanager
def watching(explanation: Explanation) -> Iterator[None]:
    """Inside another watch, this joins it."""
    with contextlib.ExitStack() as stack:
        if not _active:
            _active.append(Watch())
            stack.callback(_active.clear)
            stack.callback(_active[0].lost.clear)
            stack.enter_context(patches.installed(_active[0]))
        state = _active[0].state
        stack.enter_context(_active[0].on_this_thread(announce=True))
        state.reported.clear()
        state.explanations.append(explanation)
        stack.callback(state.explanations.remove, explanation)
        yield
