"""A signal's exception can be raised after any call, so each one in the wait takes its turn."""

import itertools
import sys
import threading

import pytest

from repros.releases.environments.environment import Environment
from repros.releases.subjects.command import Command

CALLS = 30  # enough for several turns of a polling loop


def interrupt_the_wait(after, exception):
    """A profile function that raises when the first `_wait` has made that many built-in calls."""
    count, waits = itertools.count(), []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_wait" and not waits:
            waits.append(frame)
        elif event == "return" and frame in waits:
            sys.setprofile(None)
        elif event == "c_return" and waits and next(count) == after:
            raise exception

    return profile


@pytest.mark.parametrize("exception", [KeyboardInterrupt, SystemExit], ids=["SIGINT", "SIGTERM"])
def test_an_interrupt_at_any_moment_ends_the_subject_and_does_not_hang(tmp_path, is_gone, exception):
    log, interrupted = tmp_path / "log", []
    subject = Command(["sh", "-c", "echo $$; exec sleep 600"], timeout=0.1)

    def read(after):
        sys.setprofile(interrupt_the_wait(after, exception))
        try:
            subject.run_once(Environment(tmp_path, "cpu"), log)
        except exception:
            interrupted.append(after)

    for after in range(CALLS):
        thread = threading.Thread(target=read, args=[after], daemon=True)
        thread.start()
        thread.join(20)
        assert not thread.is_alive(), f"hung when interrupted after call {after}"
        assert all(is_gone(int(pid)) for pid in log.read_text().split())
        if after not in interrupted:  # the wait makes no more calls
            break
    assert len(interrupted) > 2
