"""Run a script in a process of its own, so that its findings outlive a crash, and tell them as they come."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from repros.base import files
from repros.base.errors import WrongCall
from repros.base.processes import watchdog
from repros.explainer.explanation import Announcer, Explanation, say
from repros.explainer.settings import Settings
from repros.watch.job import processes, startup
from repros.watch.job.collector import Collector
from repros.watch.job.link import Link

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _meeting() -> tuple[str, int]:
    """An address, and how many supervisors meet there: under torchrun each rank is a `repros explain` of its own."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    parent_is_torchrun = error_file.name == "error.json" and os.environ.get("LOCAL_WORLD_SIZE", "").isdigit()
    if not parent_is_torchrun:
        return f"repros-{uuid.uuid4().hex}", 1
    attempt = hashlib.sha256(os.fsencode(error_file.parent.parent)).hexdigest()[:32]
    return f"repros-{attempt}", int(os.environ["LOCAL_WORLD_SIZE"])


class Supervisor:
    def __init__(self, arguments: Sequence[str], settings: Settings, json: Path | None) -> None:
        self._arguments, self._settings, self._json = arguments, settings, json
        self._address, self._supervisors = _meeting()
        self._announce = Announcer()
        self._saved_steps, self._was_signalled = 0, False
        self.unsaved: WrongCall | None = None

    def run(self) -> tuple[int, Explanation | None]:
        """The script's exit code, and the explanation, unless another rank's supervisor has gathered it."""
        try:
            collector = Collector(
                self._address, self._settings.kinds, lambda is_news: self._tell(collector.explanation, is_news)
            )
        except OSError:
            if self._supervisors == 1:
                raise
            return self._follow(), None
        with collector:
            started = time.monotonic()
            self._tell(collector.explanation, is_news=True)
            pid, code, with_torch = self._execute(lambda: self._each_turn(collector))
            collector.ended(pid, code, with_torch.items())
            self._await_the_others(collector, started, failed=code != 0)
            explanation = collector.conclude()
        self._tell(explanation, is_news=True)
        say(explanation.summary())
        return code, explanation

    def _follow(self) -> int:
        link = Link(self._address)
        link.send({"is_supervisor": True})
        pid, code, with_torch = self._execute(lambda: None)
        link.send({"ended": [pid, code, list(with_torch.items())]})
        return code

    def _execute(self, each_turn: Callable[[], None]) -> tuple[int, int, dict[int, str]]:
        setting = f"{self._address} {self._settings}"
        variables = startup.with_watch({**os.environ, startup.VARIABLE: setting}, setting)
        with watchdog(startup.VARIABLE, setting) as tell_watchdog:
            script = subprocess.Popen([sys.executable, *self._arguments], env=variables, close_fds=False)
            tell_watchdog(script.pid)

            def forward(number: int, _: object) -> None:
                self._was_signalled = True
                # A terminal sends Ctrl-C to the script as well, and it must not get it twice.
                if number != signal.SIGINT or not _has_terminal():
                    script.send_signal(number)

            for number in (*_FORWARDED, signal.SIGINT):
                signal.signal(number, forward)
            census = processes.Census(script.pid)
            with census.taken(each_turn):
                code = script.wait()
        self._was_signalled = False
        return script.pid, code, census.with_torch

    def _await_the_others(self, collector: Collector, started: float, failed: bool) -> None:
        """After a failure only briefly, because torchrun ends the other ranks when this one has ended."""
        ended = time.monotonic()
        while not self._was_signalled and not (failed and time.monotonic() > ended + 2):
            with collector.changed:
                others = [each for each in collector.members if each.is_supervisor]
                all_came = len(others) + 1 >= self._supervisors or time.monotonic() > started + 30
                if all_came and not any(each.is_connected for each in others):
                    return
                collector.changed.wait(processes.TURN_SECONDS)
            self._each_turn(collector)

    def _each_turn(self, collector: Collector) -> None:
        with collector.changed:
            self._tell(collector.explanation, collector.explanation.steps != self._saved_steps)

    def _tell(self, explanation: Explanation, is_news: bool) -> None:
        if not is_news:
            return
        self._announce(explanation)
        try:
            if self._json:
                files.write_json(self._json, explanation.as_json())
            self._saved_steps, self.unsaved = explanation.steps, None
        except WrongCall as error:  # a full disk: it has been printed, and is saved again with the next change
            self.unsaved = error
