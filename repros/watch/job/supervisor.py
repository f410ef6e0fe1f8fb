"""Run a command in a process of its own, so that its messages outlive a crash."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from repros.base import processes
from repros.base.processes import signals, table
from repros.base.text import one_line
from repros.watch.job import polling, startup
from repros.watch.job.collector import Collector, Outcome, Task, setting_for
from repros.watch.job.limit import Limit
from repros.watch.job.link import Link, Message

_JOIN_SECONDS = 30  # for the supervisor of each other rank to connect
_AFTER_FAILURE_SECONDS = 2  # torchrun ends the other ranks only when this one has ended
_TICK_SECONDS = 0.5
_NO_TORCH = (
    "The command started no Python that imported torch here. One in a container or on another machine is not seen."
)
_LEFT_RUNNING = "The command ended while `{}` still ran in the background, unwatched from then on. Make it `wait`."


def _under_torchrun() -> tuple[str | None, int]:
    """The address that this machine's ranks share, and their number, if torchrun starts a supervisor for each."""
    error_file, ranks = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")), os.environ.get("LOCAL_WORLD_SIZE", "")
    if error_file.name != "error.json" or not ranks.isdigit():
        return None, 1
    return f"repros-{hashlib.sha256(os.fsencode(error_file.parent.parent)).hexdigest()[:32]}", int(ranks)


class _Script:
    """The command, and the processes that it starts."""

    def __init__(self, command: Sequence[str], setting: str, forwarder: signals.Forwarder) -> None:
        self._command, self._setting, self._forwarder = command, setting, forwarder
        self._pids: list[int] = []  # its own, while it runs
        self._with_torch: dict[int, str] = {}
        self._killed: list[int] = []  # of those that would have been watched

    def with_setting(self) -> list[int]:
        return table.with_variable(startup.VARIABLE, self._setting)

    def run(self, was_ended: Callable[[], bool]) -> tuple[int, int, list[tuple[int, str]]]:
        """Returns the arguments for `Collector.exited`. Being ended at a limit is no failure."""
        variables = startup.with_watch({**os.environ, startup.VARIABLE: self._setting}, self._setting)
        with processes.watchdog(startup.VARIABLE, self._setting) as add_pid:
            script = subprocess.Popen(self._command, env=variables, close_fds=False)
            add_pid(script.pid)
            self._pids = [script.pid]
            with polling.torch_processes(script.pid) as self._with_torch:
                code = self._forwarder.wait(script)
            self._pids = []
            if -code in self._forwarder.passed_on:  # a shell dies of it, and passes nothing on
                processes.signal_orphans(startup.VARIABLE, self._setting, -code)
        with_torch = [each for each in self._with_torch.items() if each[0] not in self._killed]
        return script.pid, 0 if code == -signal.SIGKILL and was_ended() else code, with_torch

    def kill(self) -> None:
        self._killed += self.with_setting()  # one may be halfway through importing torch
        processes.kill_quietly(startup.VARIABLE, self._setting, *self._pids)


def run(
    command: Sequence[str], task: Task, on_message: Callable[[Message], None], limit: Limit | None = None
) -> tuple[int, Outcome | None]:
    """The command's exit code, and the job's outcome. Raises OSError if it cannot start.

    `on_message` also gets an empty message at the start, and then twice a second. Under torchrun one rank's supervisor
    collects for all, and the others get no message and no outcome.
    """
    address, supervisors = _under_torchrun()
    with signals.forwarding(command[1:]) as forwarder, contextlib.ExitStack() as stack:
        try:
            collector = stack.enter_context(Collector(task, on_message, address, limit))
        except OSError:
            if address is None or not (link := Link(address)).send(is_supervisor=True):
                raise
            script = _Script(command, setting_for(address, task, limit is not None), forwarder)
            pid, code, with_torch = script.run(lambda: link.ask(at="anywhere"))
            link.send(exited=[pid, code, with_torch])
            link.close()
            return code, None
        script = _Script(command, collector.setting, forwarder)
        stack.enter_context(polling.repeating(lambda: collector.deliver({}), _TICK_SECONDS))
        if limit:
            stack.enter_context(polling.repeating(lambda: limit.enforce(collector.peers, script.kill)))
        collector.deliver({})
        join_by = time.monotonic() + _JOIN_SECONDS
        pid, code, with_torch = script.run(lambda: bool(limit and limit.has_killed))
        collector.exited(pid, code, with_torch)
        give_up = time.monotonic() + (_AFTER_FAILURE_SECONDS if code else float("inf"))
        while _others_run(collector, supervisors, join_by) and time.monotonic() < give_up:
            if forwarder.received():
                break
        if any(peer.is_parked and peer.is_connected for peer in collector.peers):
            script.kill()
        if not code and not any(peer.steps for peer in collector.peers):
            _say_why_no_steps(collector, script, has_torch=bool(with_torch))
        return _concluded(collector, code, pid, limit)


def _say_why_no_steps(collector: Collector, script: _Script, has_torch: bool) -> None:
    commands = [table.command(pid) for pid in script.with_setting() if not processes.is_cleaner(pid)]
    if commands:
        collector.deliver({"notes": [_LEFT_RUNNING.format(one_line(commands[0], 200))]})
    elif not has_torch and all(peer.is_supervisor for peer in collector.peers):
        collector.deliver({"notes": [_NO_TORCH]})


def _concluded(collector: Collector, code: int, pid: int, limit: Limit | None) -> tuple[int, Outcome]:
    outcome = collector.conclude()
    raised = [peer.raised for peer in collector.peers if peer.raised and peer.steps and peer.pid != pid]
    if raised and not outcome.failure:  # a shell script goes on to its next line, and `| tee` hides the code
        outcome = replace(outcome, failure=f"ran a Python that raised {raised[0]}")
        code = int(bool(limit and limit.has_killed))  # or the launcher would have failed
    return code, outcome


def _others_run(collector: Collector, supervisors: int, join_by: float) -> bool:
    others = [peer for peer in collector.peers if peer.is_supervisor]
    more_may_come = len(others) + 1 < supervisors and time.monotonic() < join_by
    return more_may_come or any(peer.is_connected for peer in others)
