"""Start and end a watch. If it cannot start, as on a torch that has renamed something, the job goes on unwatched."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from repros.watch import self_test
from repros.watch.blocks import Block
from repros.watch.interruptions import is_the_jobs, last_line

if TYPE_CHECKING:
    from repros.watch.session import Session
    from repros.watch.subscription import Watch

_lock = threading.Lock()


@functools.cache
def _new_session() -> Session:
    self_test.require("always")  # ahead of the imports, for the better message
    from repros.watch.session import Session

    return Session()


def session() -> Session:
    with _lock:
        return _new_session()


@contextlib.contextmanager
def _failure_told(block: Block, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_the_jobs(error):
            raise
        block.broke(f"{what}: {last_line(error)}")


def keep_patches(stack: contextlib.ExitStack) -> None:
    """Until `stack` is closed. They watch nothing while no block is open."""
    try:
        stack.enter_context(session().patches.held())
    except Exception as error:  # a block will try again, and tell
        if is_the_jobs(error):
            raise


@contextlib.contextmanager
def watching(block: Block, subscribers: Mapping[str, Callable[[Watch], object]]) -> Iterator[bool]:
    """Gives whether the watch has started. Each subscriber is a function that subscribes, under its name."""
    started = None
    with _failure_told(block, "Nothing was watched, as the watch could not start"), contextlib.ExitStack() as stack:
        session().open(block, subscribers, stack)
        started = stack.pop_all()
    try:
        yield started is not None
    finally:
        if started:
            with _failure_told(block, "The last step was not checked"):
                started.close()


def exiting(status: int) -> None:
    """Say that this process is about to exit, by a way that the watch does not see."""
    session().runtime.ending.status = status


def has_failed() -> bool:
    return session().runtime.ending.has_failed()


def cut_short(block: Block, is_between_steps: bool) -> None:
    """End the watch of a process that is about to be killed. Any thread may call it."""
    session().cut_short(block, is_between_steps)


def has_pending_checks() -> bool:
    runtime = session().runtime
    return bool(runtime.pending_checks or runtime.reads.pending)
