"""What one subscriber may ask of the watch. Whatever it hands over to be called later runs under its guard."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from repros.watch import events, keys
from repros.watch.attributes import MissingAttributes
from repros.watch.blocks import Block
from repros.watch.exchange import RankExchange
from repros.watch.flow import Flow
from repros.watch.guard import Guard
from repros.watch.keepers import KeeperSearch
from repros.watch.memory import is_readable, unobserved
from repros.watch.observers import as_hook
from repros.watch.reads import OnRead
from repros.watch.runtime import Subscriber

if TYPE_CHECKING:
    from repros.watch.session import Session

Event = TypeVar("Event")


class Watch:
    def __init__(self, session: Session, name: str) -> None:
        self._session, self._runtime = session, (runtime := session.runtime)
        self._guard = Guard(partial(runtime.switch_off, name))
        self._own = runtime.subscribers[name] = Subscriber(self._guard, set(), [])
        self.here, self.note, self.can_use_tensors = runtime.here, runtime.note, runtime.can_use_tensors

    def on(self, kind: type[Event], handler: Callable[[Event], object]) -> None:
        self.during(kind, handler)

    def during(self, kind: type[Event], handler: Callable[[Event], object]) -> Callable[[], None]:
        """For an event that is too slow to hear always. Returns what ends the subscription."""
        if kind not in events.ALL:
            raise TypeError(f"{kind!r} is not an event")
        handlers, guarded = self._runtime.handlers[kind], self._guard(handler)
        handlers.append(guarded)
        self._needs(kind)

        def end() -> None:
            if guarded in handlers:
                handlers.remove(guarded)

        return end

    def until_compiled(self, kind: type[Event], handler: Callable[[Event], object]) -> Callable[[], None]:
        """As `during`, and it ends by itself before anything is compiled, since that is guarded by our keys."""
        stop, before_compiling = self.during(kind, handler), self._runtime.before_compiling

        def end() -> None:
            stop()
            if end in before_compiling:
                before_compiling.remove(end)

        before_compiling.append(end)
        return end

    def _needs(self, kind: type) -> None:
        self._own.events.add(kind)
        self._session.provide(kind)

    def after_write(self, write: events.Write, then: Callable[[], object]) -> None:
        write.afterwards.append(self._guard(then))

    def after_forward(self, forward: events.Forward | events.CompiledCall, then: Callable[[], object]) -> None:
        """Even if it raises."""
        forward.afterwards.append(self._guard(then))

    def after_call(self, call: events.TorchCall | events.FunctionCall, then: Callable[[], object]) -> None:
        """Even if it raises."""
        call.afterwards.append(self._guard(then))

    def after_load(self, load: events.StateLoading, then: Callable[[], object]) -> None:
        load.afterwards.append(self._guard(then))

    def in_checkpoint(self, start: events.CheckpointStart, handler: Callable[[events.Operation], object]) -> None:
        """Hear of each operator of this run of a checkpoint."""
        start.watchers.append(self._guard(handler))

    def hook_node(
        self, node: Any, before: Callable[..., object] | None = None, after: Callable[..., object] | None = None
    ) -> list[Any]:
        """Returns the handles. A backward that is being compiled gets no hooks."""
        if (caller := self._runtime.backwards.caller()) and caller.is_compiled:
            return []
        hooks = (node.register_prehook, before), (node.register_hook, after)
        may_exist = (of_the_job := self._session.dispatch.gradient_hooks).may_exist
        handles = [register(as_hook(hook, self._guard)) for register, hook in hooks if hook]
        of_the_job.may_exist = may_exist
        return handles

    def flag_every_read(self, is_on: bool) -> None:
        """On this thread, as from a node's hook."""
        self._session.hooks.thread.flags_every_read = is_on

    def missing_attributes(self, on_miss: Callable[[Tensor, str], object]) -> MissingAttributes:
        traps = MissingAttributes(self._guard(on_miss))
        self._own.cleanups.append(traps.clear)
        return traps

    def search_for_keeper(self, nodes: range) -> KeeperSearch | None:
        """It slows the job until it is ended. Compiled code would not be seen into, and might be compiled again."""
        if not self.can_see_operators():
            return None
        search = KeeperSearch(nodes, self._guard)
        self._own.cleanups.append(search.end)
        return search

    def exchange(self, topic: str, world: events.WorldStart, each_turn: Callable[[], object]) -> RankExchange:
        """A way to hear from the same subscriber on other ranks."""
        exchange = RankExchange(topic, world, each_turn, self._guard)
        self._own.cleanups.append(exchange.withdraw)
        return exchange

    # Values. Each read stalls a GPU.

    def read_later(self, tensors: Sequence[Tensor], then: OnRead) -> None:
        """At the step's end, `then` gets all their elements in one list, as float32. Requests keep their order."""
        self._runtime.reads.pending.append((tensors, self._guard(then)))

    def read_number(self, value: object, then: Callable[[float], object]) -> None:
        """At once if it is a number, later if it is a tensor of one, and otherwise never."""
        if isinstance(value, Real):
            then(float(value))
        elif isinstance(value, Tensor) and is_readable(value) and value.numel() == 1 and self.can_use_tensors():
            with unobserved():
                self.read_later([value.detach()], lambda numbers: then(numbers[0]))

    def read_now(self) -> None:
        """All that is waiting. This is for after a symptom."""
        self._runtime.reads.flush()

    def set_pending(self, check: object, is_pending: bool) -> None:
        """Say that something may yet become a finding, so that an abrupt exit is no all-clear."""
        (self._runtime.pending_checks.add if is_pending else self._runtime.pending_checks.discard)(check)

    def substituting(self, values: Mapping[events.Saved, Tensor]) -> contextlib.AbstractContextManager[None]:
        """For running a node again: it unpacks these, and no hook or subscriber hears of it."""
        return self._session.hooks.substituting(values)

    # The close watch, in which every operator is seen.

    def follow(self) -> Flow:
        """No step is watched closely unless a subscriber has called this."""
        self._runtime.closely.is_needed = True
        self._needs(events.TensorMade)
        return self._runtime.flow

    def is_close(self) -> bool:
        return self._runtime.closely.is_on and self.can_use_tensors()

    def watch_closely(self, steps: int = 1) -> None:
        """The next steps, because a symptom was seen."""
        self._runtime.closely.request(steps)

    # Where this thread is.

    @property
    def blocks(self) -> list[Block]:
        return self._runtime.own_blocks()

    @property
    def backward(self) -> events.BackwardStart | None:
        """The outermost one, as its caller or as a device's thread."""
        return caller.start if (caller := self._runtime.backwards.caller()) else None

    @property
    def running_backwards(self) -> list[events.BackwardStart]:
        """On all threads."""
        return [start for start, _ in list(self._runtime.backwards.running)]

    @property
    def checkpoints(self) -> Sequence[events.Checkpoint]:
        """Outermost first."""
        return self._runtime.checkpoints.all

    def can_see_operators(self) -> bool:
        """Whether `Operation` may be subscribed to for a while. Compiled code would be compiled again for it."""
        return not self._runtime.closely.has_compiled and self.can_use_tensors()

    def may_have_gradient_hooks(self) -> bool:
        return self._session.dispatch.gradient_hooks.may_exist

    def error_that_ends_it(self) -> type[BaseException] | None:
        """For `Closing`."""
        return self._runtime.ending.error()

    def has_user_hooks(self) -> bool:
        return self._session.threads.has_user_hooks()

    def is_in_operation(self) -> bool:
        """Whether an operator is running that will be an `Operation`."""
        return bool(keys.is_excluded(keys.OPERATIONS))
