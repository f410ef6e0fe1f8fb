"""The one way in which code of ours runs inside a job: an error switches that part off, and the job goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from repros.watch import compat, memory
from repros.watch.interruptions import is_the_jobs, last_line

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Guard:
    """For one part of the watch. `on_failure` is given the cause.

    A part that `stays_on` is one that the job now depends on, such as what takes our hooks off for torch.func.
    """

    def __init__(self, on_failure: Callable[[str], None], stays_on: bool = False) -> None:
        self._on_failure, self._stays_on = on_failure, stays_on
        self.is_on = True

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
        """`function`, made safe to call from the job. Once the part is off, it does nothing."""

        def guarded(*args: Any) -> Any:
            try:
                if self.is_on:
                    # Python calls much faster without a star, and each handler of an event takes one argument.
                    return function(args[0]) if len(args) == 1 else function(*args)  # type: ignore[call-arg]
            except BaseException as error:
                self.caught(error)
            return None

        return compat.never_compile(guarded)  # type: ignore[no-any-return]

    @compat.never_compile
    def always(self, function: Callable[[], object]) -> None:
        """Call it, even if the part is off."""
        try:
            function()
        except BaseException as error:
            self.caught(error)

    def caught(self, error: BaseException) -> None:
        if is_the_jobs(error):
            memory.unobserved.end_all()
            raise error
        self.fail(last_line(error))

    def fail(self, cause: str) -> None:
        if self.is_on:
            self.is_on = self._stays_on
            self._on_failure(cause)
