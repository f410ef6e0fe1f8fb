"""Run the task in this Python, and tell the collector how this Python ends."""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
import sys
import threading
from dataclasses import dataclass, field

from repros.watch import patches, start
from repros.watch.blocks import Block
from repros.watch.job.link import Link
from repros.watch.job.parking import Parking

_OTHER_THREAD = "torch was first imported on another thread than the main one, which was therefore not watched."


@dataclass
class Process:
    """The argument of a task's function, which starts watching, puts its clean-up on the two stacks, and returns."""

    link: Link
    argument: str
    is_whole: bool  # or else only a section of it is watched
    watching: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when the watch ends
    patches: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed then or later
    block: Block | None = None  # the function sets it once that is watched
    parking: Parking | None = None
    _steps: int = 0

    def stepping(self) -> None:
        """For the block's `steps_changed`. If the job has come to its limit, this does not return."""
        if self.parking:
            self.parking.stepping()
        if self.block and self._steps != self.block.steps.begun:
            self._steps = self.block.steps.begun
            self.link.send({"steps": self._steps}, wait=False)

    def end(self) -> None:
        with self.link.guard("The last step was not checked"):
            self.watching.close()
        self.report_exit()

    def report_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # where Python keeps an exception that nothing caught
        if self.parking:
            self.parking.exiting(has_failed=not self.block or start.has_failed())
        if self.link.is_open:
            self.link.send(wait=False, is_exiting=True, raised=None if error is None else type(error).__name__)
            self.link.close()

    def unpatch(self) -> None:
        with self.link.guard("A patch was not undone"):
            self.patches.close()


def _patch_exit(process: Process) -> None:
    """`os._exit` runs no exit handlers, and every fork of multiprocessing ends with it."""
    original = os._exit

    @functools.wraps(original)
    def report_and_exit(status: int) -> None:
        try:
            with process.link.guard("The last step was not checked"):
                caller = sys._getframe(1).f_globals.get("__name__", "")
                if process.block:
                    start.exiting(status)
                if process.link.is_open and caller.startswith("multiprocessing."):
                    process.end()
                elif not (process.block and start.has_pending_checks()):  # not run, as the device may be hung
                    process.report_exit()
        finally:
            original(status)

    report_and_exit.__module__ = "os"  # pickle would look in `posix`, and find the original
    process.patches.enter_context(patches.replaced(os, "_exit", report_and_exit))


def enter(setting: str, is_whole: bool = True) -> Process:
    """Call the task's function. If that fails, the process goes on unwatched."""
    address, kind, function, argument = setting.split(" ", 3)
    process = Process(Link(address), argument, is_whole)
    process.link.send()
    with process.link.guard(f"{sys.executable} was not watched"), contextlib.ExitStack() as on_failure:
        on_failure.callback(process.unpatch)
        on_failure.callback(process.watching.close)
        pkgutil.resolve_name(function)(process)
        _patch_exit(process)
        if kind == "limited":
            process.parking = Parking(process.link, process.block)
        on_failure.pop_all()
        if is_whole and threading.current_thread() is not threading.main_thread():
            process.link.send({"notes": [_OTHER_THREAD]})
    return process
