"""The one way in which code of ours runs inside a job: an error switches that part off, and the job goes on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from repros.watch import compat, memory
from repros.watch.interruptions import is_the_jobs, last_line

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _call(guard: Guard, always: bool, function: Callable[..., Any], /, *args: Any) -> Any:
    if guard.is_on or always:
        try:
            return function(*args)
        except BaseException as error:
            if is_the_jobs(error):
                memory.unobserved.end_all()
                raise
            guard.fail(last_line(error))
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
