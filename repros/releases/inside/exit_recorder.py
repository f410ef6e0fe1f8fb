"""Records whether an exception ended this Python. The output cannot tell, since a handled traceback looks the same.

This file is copied into each environment, whose every Python calls `start` as it starts up.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any

RECORDS, STARTUP = "REPROS_ENDINGS", "REPROS_STARTUP"  # a file to append to, and code to run first


def _child(error: BaseException) -> dict[str, object]:
    """The child's exit code and pid, if `error` is how torchrun, `mp.spawn` or `subprocess` reports a failed child."""
    launcher: Any = error
    match type(error).__name__:
        case "ChildFailedError":
            first = launcher.get_first_failure()[1]
            return {"child_code": first.exitcode, "child_pid": first.pid}
        case "ProcessExitedException":
            return {"child_code": launcher.exit_code, "child_pid": launcher.error_pid}
        case "CalledProcessError":
            return {"child_code": launcher.returncode}
    return {}


def _describe(error: BaseException | None) -> dict[str, object]:
    if not isinstance(error, Exception):
        return {}
    import traceback

    text = "".join(traceback.format_exception(error))[-20_000:]
    return {"name": type(error).__name__, "message": str(error)[:20_000], "text": text, **_child(error)}


def start() -> None:
    is_helper = "multiprocessing.resource_tracker" in sys.orig_argv[-1]  # it outlives the program that it serves
    if RECORDS not in os.environ or is_helper or hasattr(sys.exit, "__code__"):  # a venv reads its .pth files twice
        return
    path, real_exit = os.environ[RECORDS], sys.exit
    handled: dict[str, object] = {}

    def exit_and_remember(status: str | int | None = None) -> None:
        """An exception has also ended the program if its handler exits, as Hydra's does."""
        nonlocal handled
        handled = _describe(sys.exc_info()[1]) if status else {}
        real_exit(status)

    def record() -> None:
        import contextlib
        import json

        # Python keeps an exception that nothing caught in `last_value`.
        ending = _describe(getattr(sys, "last_value", None)) or handled
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(json.dumps({"pid": os.getpid(), **ending}).encode() + b"\n")

    exit_and_remember.__module__, exit_and_remember.__qualname__ = "sys", "exit"  # so that it still pickles
    sys.exit = exit_and_remember  # type: ignore[assignment]
    atexit.register(record)
    exec(os.environ.get(STARTUP, ""), {})
