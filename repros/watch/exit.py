"""Whether the job is ending badly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from repros.watch.patches import Patch


class Exit:
    def __init__(self) -> None:
        self.status: object = None

    def has_failed(self) -> bool:
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit):
            return bool(error.code)
        return bool(self.status) or error is not None or getattr(sys, "last_value", None) is not None

    def patches(self) -> Iterator[Patch]:
        """A spawned rank catches its own exception, and then calls sys.exit."""
        leave, self.status = sys.exit, None

        @functools.wraps(leave)
        def leaving(status: Any = None, /) -> None:
            self.status = status
            leave(status)

        yield sys, "exit", leaving
