"""Whether the job is ending badly."""

from __future__ import annotations

import sys

from repros.watch.observers import Call, Patcher


def _uncaught() -> BaseException | None:
    """What has ended the main program. Notebooks, debuggers and pytest put errors that they have caught there too."""
    error: BaseException | None = getattr(sys, "last_value", None)
    outermost = error.__traceback__ if error is not None else None
    return error if outermost and outermost.tb_frame.f_globals.get("__name__") in ("__main__", "runpy") else None


def _errors() -> set[int]:
    return {id(each) for each in (sys.exc_info()[1], _uncaught()) if each is not None}


class Ending:
    def __init__(self) -> None:
        self.status: object = None
        self._earlier: set[int] = set()  # errors that are older than the watch

    def has_failed(self) -> bool:
        error = sys.exc_info()[1]
        return bool(error.code if isinstance(error, SystemExit) else self.status or _errors() - self._earlier)

    def error(self) -> type[BaseException] | None:
        """The type of what it has failed on, if that is known."""
        error = sys.exc_info()[1] or _uncaught()
        return None if error is None or id(error) in self._earlier else type(error)

    def install(self, patcher: Patcher) -> None:
        """A spawned rank catches its own exception, and then calls sys.exit."""

        def exiting(call: Call) -> None:
            self.status = call.argument(0, "status")

        self.status, self._earlier = None, _errors()
        patcher.observe(sys, "exit", exiting)
