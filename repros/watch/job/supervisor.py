"""Run a command in a process of its own, so that its messages outlive a crash."""

from __future__ import annotations

import hashlib
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from repros.base import processes
from repros.base.processes import signals
from repros.watch.job import polling, startup
from repros.watch.job.collector import Collector, Outcome, Task, setting_for
from repros.watch.job.link import Link, Message

_JOIN_SECONDS = 30  # for the supervisor of each other rank to connect
_AFTER_FAILURE_SECONDS = 2  # torchrun ends the other ranks only when this one has ended


def _under_torchrun() -> tuple[str | None, int]:
    """The address that this machine's ranks share, and their number, if torchrun starts a supervisor for each."""
    error_file, ranks = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")), os.environ.get("LOCAL_WORLD_SIZE", "")
    if error_file.name != "error.json" or not ranks.isdigit():
        return None, 1
    return f"repros-{hashlib.sha256(os.fsencode(error_file.parent.parent)).hexdigest()[:32]}", int(ranks)


def _execute(
    command: Sequence[str], setting: str, forwarder: signals.Forwarder
) -> tuple[int, int, list[tuple[int, str]]]:
    """Returns the arguments for `Collector.exited`."""
    variables = startup.with_watch({**os.environ, startup.VARIABLE: setting}, setting)
    with processes.watchdog(startup.VARIABLE, setting) as add_pid:
        script = subprocess.Popen(command, env=variables, close_fds=False)
        add_pid(script.pid)
        with polling.torch_processes(script.pid) as with_torch:
            code = forwarder.wait(script)
    return script.pid, code, list(with_torch.items())


def run(command: Sequence[str], task: Task, on_message: Callable[[Message], None]) -> tuple[int, Outcome | None]:
    """The command's exit code, and the job's outcome. Raises OSError if it cannot start.

    `on_message` also gets an empty message at the start, and then twice a second. Under torchrun one rank's supervisor
    collects for all, and the others get no message and no outcome.
    """
    address, supervisors = _under_torchrun()
    with signals.forwarding(command[1:]) as forwarder:
        try:
            collector = Collector(task, on_message, address)
        except OSError:
            if address is None or not (link := Link(address)).send(is_supervisor=True):
                raise
            pid, code, with_torch = _execute(command, setting_for(address, task), forwarder)
            link.send(exited=[pid, code, with_torch])
            link.close()
            return code, None
        with collector, polling.repeating(lambda: collector.deliver({})):
            collector.deliver({})
            join_by = time.monotonic() + _JOIN_SECONDS
            pid, code, with_torch = _execute(command, collector.setting, forwarder)
            collector.exited(pid, code, with_torch)
            give_up = time.monotonic() + (_AFTER_FAILURE_SECONDS if code else float("inf"))
            while _others_run(collector, supervisors, join_by) and time.monotonic() < give_up:
                if forwarder.received():
                    break
            return code, collector.conclude()


def _others_run(collector: Collector, supervisors: int, join_by: float) -> bool:
    others = [peer for peer in collector.peers if peer.is_supervisor]
    more_may_come = len(others) + 1 < supervisors and time.monotonic() < join_by
    return more_may_come or any(peer.is_connected for peer in others)
