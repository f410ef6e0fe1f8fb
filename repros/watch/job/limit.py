"""Decide when a job has run far enough, and end it. `parking` is the other half, inside each of its Pythons.

No exception or signal asks the job to end, since it might catch that, save a checkpoint, or print a traceback for each
rank. Each Python is *parked* instead: it ends its watch, flushes its files and waits. Then all are killed together.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from repros.base.processes import table
from repros.watch.job.peer import Peer

MOST_BACKWARDS = 512  # in one step: an optimizer may be built, and then never step
# How long a job that is due may go without a step, as in an evaluation or a hang, before it is parked where it is.
_AFTER_STEPS_SECONDS, _AFTER_STOP_SECONDS = 10.0, 2.0
_SETTLE_SECONDS = 0.5  # for a process that is just about to take its first step
_PARKING_SECONDS = 15  # its last checks may wait for a device that hangs


class Limit:
    """It ends a job after `steps`, or once `stop` has been called."""

    def __init__(self, steps: int | None = None) -> None:
        self._steps = steps
        self.is_stopped = self.has_killed = self.met_endless_step = self._is_due = False
        self._progress_at = time.monotonic()
        self._parks_all_since: float | None = None

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped, self._progress_at = True, time.monotonic()

    def lower_to(self, steps: int) -> None:
        """Unlike `stop`, this lets a step that has begun come to its end."""
        self._steps = min(steps, self._steps or steps)

    def parks(self, peer: Peer, at: str, begun: int = 0, ended: int = 0) -> bool:
        """The answer to a process that is `at` a backward, an endless step, its exit, or anywhere."""
        if at == "anywhere" and not self._is_due and self._steps and peer.earlier + ended >= self._steps:
            self._is_due, self._progress_at = True, time.monotonic()
        if at == "anywhere" or self._parks_all_since:
            return self._parks_all_since is not None
        if at == "exit" and table.parent(peer.pid) == os.getpid():
            return False  # the whole job is ending by itself
        is_past = self._steps is not None and (at == "endless" or peer.earlier + begun + (at == "exit") > self._steps)
        self._is_due |= is_past
        self.met_endless_step |= is_past and at == "endless"
        self._progress_at = time.monotonic()
        return is_past or self.is_stopped

    def enforce(self, peers: Sequence[Peer], kill: Callable[[], object]) -> None:
        """Call it again and again while the job runs."""
        if self.has_killed or not (self._is_due or self.is_stopped):
            return
        now, running = time.monotonic(), [peer for peer in peers if peer.is_connected and not peer.is_supervisor]
        parked, others = ([peer for peer in running if peer.is_parked == each] for each in (True, False))
        if self._parks_all_since is None:
            have_come = len(parked) >= max((peer.ranks for peer in parked), default=1)
            patience = _AFTER_STOP_SECONDS if self.is_stopped else _AFTER_STEPS_SECONDS
            if have_come and not any(peer.steps for peer in others):
                patience = _SETTLE_SECONDS
            if now - self._progress_at > patience:
                self._parks_all_since = now
        elif not any(peer.can_park for peer in others) or now - self._parks_all_since > _PARKING_SECONDS:
            self.has_killed = True
            kill()
