"""Gather what a job's processes hand in, as it comes."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import textwrap
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from signal import Signals
from typing import Any

from repros.base import files
from repros.explainer.explanation import Explanation

_LONGEST_MESSAGE = 64 * files.MIB
_CREDENTIALS = struct.Struct("iII")
_CUT_SHORT = (
    "A process of the job was killed, or was still running at its end. Its last step may not have been checked."
)
ESCAPED = "It may be older than Python 3.10, or have dropped its environment."


@dataclass
class _Member:
    pid: int
    steps: int = 0
    left: bool = False
    raised: str | None = None
    is_connected: bool = True
    is_supervisor: bool = False  # of another rank under the same torchrun


class Collector:
    """Raises OSError if another has the address. `on_change` is told whether more than the count of steps changed."""

    def __init__(self, address: str, kinds: Sequence[str], on_change: Callable[[bool], None] = lambda _: None) -> None:
        self.explanation = Explanation()
        self.explanation.checked, self.explanation.subject = list(kinds), "the script"
        self.members: list[_Member] = []
        self.changed = threading.Condition()
        self._on_change, self._is_open = on_change, True
        self._endings: list[tuple[int, int]] = []
        self._listener = socket.create_server("\0" + address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)

    def __enter__(self) -> Collector:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self.changed:
            self._is_open = False
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._listen, args=(self._listener.accept()[0],), daemon=True).start()

    def _listen(self, connection: socket.socket) -> None:
        pid, user, _ = _CREDENTIALS.unpack(
            connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        member = _Member(pid)
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            if user != os.geteuid():  # such a socket has no permissions of its own
                return
            self.members.append(member)
            while line := lines.readline(_LONGEST_MESSAGE):
                message = json.loads(line)
                with self.changed:
                    if not self._is_open:
                        break
                    self._take(member, message)
                    self.changed.notify_all()
                if message["wait"]:
                    connection.sendall(b"\n")
        with self.changed:
            member.is_connected = False
            self.changed.notify_all()

    def _take(self, member: _Member, message: dict[str, Any]) -> None:
        explanation, handed_in = self.explanation, message.get("explanation", {})
        for name in ("steps", "left", "raised", "is_supervisor"):
            setattr(member, name, message.get(name, getattr(member, name)))
        if "ended" in message:
            self.ended(*message["ended"])
        for name in ("findings", "warnings"):
            for finding in handed_in.get(name, ()):
                explanation.add(finding, warning=name == "warnings")
        for note in handed_in.get("notes", ()):
            explanation.note(note)
        explanation.steps = max(each.steps for each in self.members)
        self._on_change(bool(handed_in))

    def ended(self, pid: int, code: int, with_torch: Iterable[tuple[int, str]] = (), why: str = ESCAPED) -> None:
        """A script has. `with_torch` has the pid and command of each of its processes that was seen to load torch."""
        with self.changed:
            self._endings.append((pid, code))
            watched = {each.pid for each in self.members}
            for command in (command for each, command in with_torch if each not in watched and code >= 0):
                self.explanation.note(f"`{textwrap.shorten(command, 200)}` loaded torch and was not watched. {why}")

    def conclude(self) -> Explanation:
        """Once the job has ended."""
        with self.changed:
            self.changed.wait_for(lambda: not any(each.is_connected and each.steps for each in self.members), 2)
            self._is_open = False
        pid, code = next((ending for ending in self._endings if ending[1]), (0, 0))
        raised = next((each.raised for each in self.members if each.pid == pid and each.raised), None)
        if code >= 0 and any(each.steps and not each.left for each in self.members):
            self.explanation.note(_CUT_SHORT)
        self.explanation.finish(_failure(code, raised), killed=code < 0)
        return self.explanation


def _failure(code: int, raised: str | None) -> str | None:
    if code < 0:
        return f"was killed by {next((each.name for each in Signals if each == -code), f'signal {-code}')}"
    return None if not code else f"raised {raised}" if raised else f"exited with code {code}"
