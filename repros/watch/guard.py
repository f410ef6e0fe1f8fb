"""The one way in which code of ours runs inside a job: an error switches that part off, and the job goes on."""

from __future__ import annotations

import inspect
import signal
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from repros.watch import compat, memory

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _is_handling_a_signal(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. It may have dropped that, or else have unregistered itself."""
    if str(frame.f_globals.get("__name__")).startswith("repros."):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *(more if type(more := values.get(rest or "")) is tuple else ())]
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(each is frame.f_back for each in given) or any(
        getattr(handler, "__code__", None) is frame.f_code for handler in handlers
    )


def is_the_jobs(error: BaseException) -> bool:
    """Whether it only passes through our code: Ctrl-C, or whatever else a signal handler raised there."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, Exception) or any(map(_is_handling_a_signal, frames))


def _call(guard: Guard, always: bool, function: Callable[..., Any], /, *args: Any) -> Any:
    if guard.is_on or always:
        try:
            return function(*args)
        except BaseException as error:
            if is_the_jobs(error):
                memory.unobserved.end_all()
                raise
            guard.fail(traceback.format_exception_only(error)[-1].strip())
    return None


_call = compat.never_compile(_call)


class Guard:
    """For one part of the watch. `on_failure` is given the cause.

    A part that `stays_on` is one that the job now depends on, such as what takes our hooks off for torch.func.
    """

    def __init__(self, on_failure: Callable[[str], None], stays_on: bool = False) -> None:
        self._on_failure, self._stays_on = on_failure, stays_on
        self.is_on = True
        self.always: Callable[[Callable[[], object]], object] = partial(_call, self, True)  # calls it, even when off

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
        """`function`, made safe to call from the job. Once the part is off, it does nothing."""
        return partial(_call, self, False, function)

    def fail(self, cause: str) -> None:
        if self.is_on:
            self.is_on = self._stays_on
            self._on_failure(cause)
