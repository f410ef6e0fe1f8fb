"""Whether the job is ending badly."""

from __future__ import annotations

import sys

from repros.watch.observers import Call, Patcher


class Ending:
    def __init__(self) -> None:
        self.status: object = None

    def has_failed(self) -> bool:
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit):
            return bool(error.code)
        return bool(self.status) or error is not None or getattr(sys, "last_value", None) is not None

    def install(self, patcher: Patcher) -> None:
        """A spawned rank catches its own exception, and then calls sys.exit."""

        def exiting(call: Call) -> None:
            self.status = call.argument(0, "status")

        self.status = None
        patcher.observe(sys, "exit", exiting)
