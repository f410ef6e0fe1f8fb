"""Watch this process from its import of torch to its end, and hand in what is found."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable

from repros.base.errors import NoAnswer
from repros.explainer import require_torch
from repros.explainer.explanation import Announcer, Explanation
from repros.explainer.settings import Settings
from repros.watch import patches
from repros.watch.job.link import Link

_OTHER_THREAD = "torch was first imported on another thread than the main one, which was therefore not watched."


def join(setting: str, lingering: contextlib.ExitStack | None = None) -> Callable[[], None]:
    """Returns what to call at exit. With `lingering` the watch is of a stretch, and that stack undoes the patches."""
    address, _, rest = setting.partition(" ")
    settings = Settings.parse(rest)
    link, announce, stack = Link(address), Announcer(), contextlib.ExitStack()
    whole_process, patched = lingering is None, lingering or stack

    def hand_in(explanation: Explanation) -> None:
        if not link.send({"explanation": explanation.as_json()}):
            announce(explanation)

    def count_steps() -> None:
        link.send({"steps": explanation.steps}, wait=False)

    def take_leave() -> None:
        error = getattr(sys, "last_value", None)  # where Python keeps an exception that nothing caught
        if link.is_open:
            link.send({"left": True, "raised": error and type(error).__name__}, wait=False)
            link.close()

    explanation = Explanation(hand_in)
    explanation.checked = list(settings.kinds)
    link.send({})
    try:
        require_torch(sys.modules["torch"].__version__)
        from repros.explainer import watching as watch

        patched.enter_context(watch.in_place())
        stack.enter_context(watch.watching(explanation, settings, whole_process, count_steps))
    except (NoAnswer, ImportError, AttributeError, RuntimeError) as error:  # the job's own import must not fail
        explanation.note(f"{sys.executable} was not watched: {error}")
        return take_leave
    if whole_process and threading.current_thread() is not threading.main_thread():
        explanation.note(_OTHER_THREAD)
    exit_at_once = os._exit

    def end() -> None:
        stack.close()
        take_leave()

    def leave_and_exit(status: int) -> None:
        """Every fork of multiprocessing ends so. Any other caller may be leaving a hang, so no device is read."""
        try:
            if link.is_open and sys._getframe(1).f_globals.get("__name__", "").startswith("multiprocessing."):
                watch.exiting(status)
                end()
            elif not watch.has_doubts():
                take_leave()
        finally:
            exit_at_once(status)

    leave_and_exit.__module__, leave_and_exit.__qualname__ = "os", "_exit"  # so that it still pickles
    patches.apply(patched, [(os, "_exit", leave_and_exit)])
    return end
