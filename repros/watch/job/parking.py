"""In a job that has a `limit`: ask whether this Python may go on, and if not, make it ready to be killed.

It asks at each backward, so all that follows the last step has run, such as another optimizer's step and the logging. A
thread asks too, for a Python that comes to no further backward.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
import threading
from time import sleep  # by name, so that a test that mocks `time.sleep` does not affect us

from repros.watch import start
from repros.watch.blocks import Block, Steps
from repros.watch.job.limit import MOST_BACKWARDS
from repros.watch.job.link import Link

_POLL_SECONDS = 0.1


def _flush(with_files: bool) -> None:
    kinds = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
    opened = [each for each in gc.get_objects() if type(each) in kinds] if with_files else []
    for stream in (sys.stdout, sys.stderr, *opened):
        with contextlib.suppress(Exception):
            stream.flush()


def _ranks() -> int:
    distributed = sys.modules["torch"].distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1


class Parking:
    """`block` is None if the watch could not start."""

    def __init__(self, link: Link, block: Block | None) -> None:
        self._link, self._block, self._steps = link, block, block.steps if block else Steps()
        self._first_pid, self._pid = os.getpid(), 0
        self._step, self._backwards = -1, 0
        self._start_asking()

    def _start_asking(self) -> None:
        if self._pid != os.getpid():  # a fork has no threads
            self._pid, self._lock, self._is_parked, self._is_over = os.getpid(), threading.RLock(), False, False
            self._link.send(can_park=True)
            threading.Thread(target=self._keep_asking, name="repros", daemon=True).start()

    def _must_park(self, at: str) -> bool:
        return self._link.ask(at=at, begun=self._steps.begun, ended=self._steps.ended)

    def _keep_asking(self) -> None:
        while not (self._is_over or self._is_parked or self._link.has_failed):
            with self._lock:
                if not self._is_over and self._must_park("anywhere"):
                    self._park(is_between_steps=self._steps.begun == self._steps.ended)
            sleep(_POLL_SECONDS)

    def stepping(self) -> None:
        """Call it as a backward begins. It may never return."""
        self._start_asking()
        if (begun := self._steps.begun) == self._steps.ended:
            return
        self._step, self._backwards = begun, self._backwards + 1 if begun == self._step else 1
        is_endless = self._backwards > MOST_BACKWARDS
        if self._must_park("endless" if is_endless else "backward"):
            self._park(is_between_steps=is_endless or self._backwards == 1)
            self._wait()

    def exiting(self, has_failed: bool) -> None:
        """Or the script that started this Python would go on to its next line. A failure takes its usual course."""
        if self._pid == os.getpid():
            with self._lock:
                self._is_over = True
            if self._steps.begun and not has_failed and self._must_park("exit"):
                self._park(is_between_steps=True)
                self._wait()

    def _park(self, is_between_steps: bool) -> None:
        with self._lock:
            if self._is_parked:
                return
            self._is_parked, ranks = True, 1
            with self._link.guard("The last step was not checked"):
                if self._block:
                    start.cut_short(self._block, is_between_steps)
                ranks = _ranks()
            _flush(with_files=self._pid == self._first_pid)  # a fork has copies of its parent's buffers
            self._link.send(is_parked=True, is_exiting=is_between_steps, ranks=ranks)

    def _wait(self) -> None:
        while self._link.send():
            sleep(_POLL_SECONDS)
