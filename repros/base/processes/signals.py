"""Pass signals on to a child in this process's own group, so that it gets each exactly once.

Sharing the group leaves the child its terminal: input, Ctrl-C and Ctrl-Z work as they would without us. But a signal
that was sent to the group, or to each process of a cgroup, has then reached the child already, and nothing in it says
so. So a *sentinel* runs beside the child, and only collects signals. We pass on those that it did not get too.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

SAME_SIGNAL_SECONDS = 0.5  # a sender that goes through the processes one by one reaches them all within this time
_POLL_SECONDS = 0.1
# These report this process's own faults, or stop and continue it.
_OWN = ("SEGV", "BUS", "FPE", "ILL", "TRAP", "SYS", "PIPE", "XFSZ", "KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT")
_CAUGHT = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _OWN}
# It blocks every signal. Asked, it answers with the numbers of those that are pending, and a zero.
_SENTINEL = """\
import os, signal
while os.read(0, 1):
    pending = iter(lambda: signal.sigtimedwait(signal.valid_signals(), 0), None)
    os.write(0, bytes([*(each.si_signo for each in pending), 0]))
"""


@contextlib.contextmanager
def sentinel(arguments: Sequence[str], has_own_session: bool = False) -> Iterator[Callable[[], bytes]]:
    """Yields a function that gives the signals that the sentinel has got since it was last called."""
    ours, theirs = socket.socketpair()
    ours.settimeout(2)

    def ask() -> bytes:
        with contextlib.suppress(OSError):  # someone has killed or stopped it
            ours.send(b"?")
            return ours.recv(4096)
        return b""

    # With the child's arguments, `pkill -f train.py` reaches it when it reaches the child.
    command = [sys.executable, "-I", "-S", "-c", _SENTINEL, *arguments]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # which it inherits
    try:
        process = subprocess.Popen(
            command,
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=has_own_session,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    with ours, process:
        try:
            yield ask
        finally:
            process.kill()


class Forwarder:
    """For the main thread of a process that ends soon after its child: from `wait` on, signals no longer end it."""

    def __init__(self, ask_sentinel: Callable[[], bytes]) -> None:
        self._ask_sentinel = ask_sentinel
        self.passed_on: set[int] = set()
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def received(self) -> list[int]:
        """The signals that have come since the last call. It waits a moment for one, or for the end of a child."""
        is_ready = select.select([self._reader], [], [], _POLL_SECONDS)[0]
        return [number for number in os.read(self._reader, 4096) if number != signal.SIGCHLD] if is_ready else []

    def wait(self, child: subprocess.Popen[bytes]) -> int:
        """Its exit code. Handlers are set only now, so that the child has inherited what was ignored, as by nohup."""
        signal.set_wakeup_fd(self._writer)  # this works whichever thread a signal lands on
        for caught in _CAUGHT:
            signal.signal(caught, lambda *_: None)
        waiting: deque[tuple[float, int]] = deque()
        sentinel_got: dict[int, float] = {}
        while child.poll() is None:
            waiting += [(time.monotonic(), number) for number in self.received()]
            asked = time.monotonic()
            sentinel_got |= dict.fromkeys(self._ask_sentinel(), time.monotonic())
            while waiting and waiting[0][0] < asked - SAME_SIGNAL_SECONDS:
                came, number = waiting.popleft()
                was_shared = sentinel_got.get(number, -math.inf) > came - SAME_SIGNAL_SECONDS
                with contextlib.suppress(OSError):  # it may have become another user's
                    if not was_shared or os.getpgid(child.pid) != os.getpgrp():
                        os.kill(child.pid, number)
                        self.passed_on.add(number)
        return child.returncode


@contextlib.contextmanager
def forwarding(arguments: Sequence[str]) -> Iterator[Forwarder]:
    """Start the child, with these arguments, inside the block."""
    with sentinel(arguments) as ask:
        yield Forwarder(ask)
