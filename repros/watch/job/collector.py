"""Receive the messages of a job's processes, and keep track of how those end."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from json import loads  # by name, so that a test that mocks `json.loads` does not affect us
from typing import Any

from repros.base import files
from repros.base.exits import ending
from repros.base.processes import table
from repros.base.text import one_line
from repros.watch.job.limit import Limit
from repros.watch.job.link import NO, YES, Message, broken
from repros.watch.job.peer import Peer

_LONGEST_MESSAGE = 64 * files.MIB
_CREDENTIALS = struct.Struct("iII")
_CUT_SHORT = (
    "A process of the job was killed, or was still running at its end. Its last step may not have been checked."
)
_MID_STEP = "A process was in the middle of a step when the job was ended, so its last checks did not run."
WHY_UNWATCHED = "It may be older than Python 3.10, or have dropped its environment."


@dataclass(frozen=True)
class Task:
    function: str  # a dotted name. It is called with a `process.Process`
    argument: str


@dataclass(frozen=True)
class Outcome:
    failure: str | None  # how the first script that failed did so: "raised KeyError"
    was_killed: bool


class Collector:
    """`on_message` is called on various threads, with `changed` held. Raises OSError if the address is taken."""

    def __init__(
        self, task: Task, on_message: Callable[[Message], None], address: str | None = None, limit: Limit | None = None
    ) -> None:
        address = address or f"repros-{uuid.uuid4().hex}"
        self.setting, self._limit = setting_for(address, task, limit is not None), limit
        self.peers: list[Peer] = []
        self.changed = threading.Condition()
        self._on_message, self._is_open = on_message, True
        self._exits: list[tuple[int, int]] = []
        self._listener = socket.create_server("\0" + address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)

    def __enter__(self) -> Collector:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self.changed:
            self._is_open = False
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def deliver(self, message: Message) -> None:
        with self.changed:
            try:
                if self._is_open:
                    self._on_message(message)
            except Exception as error:
                with contextlib.suppress(Exception):  # the callback may fail again
                    self._on_message(broken("A message was lost", error))

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._listen, args=(self._listener.accept()[0],), daemon=True).start()

    def _listen(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        started = table.start_time(pid)
        before = [each for each in self.peers if each.left_at is not None and each.left_at <= started]
        peer = Peer(pid, earlier=max((each.earlier + each.steps for each in before), default=0))
        # A kill can cut a line short.
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            if user != os.geteuid():  # an abstract socket has no file permissions
                return
            self.peers.append(peer)
            while (line := lines.readline(_LONGEST_MESSAGE)) and self._is_open:
                sent = loads(line)
                question = sent["status"].pop("question", None)
                self._receive(peer, sent["message"], sent["status"])
                if sent["wait"]:
                    parks = question and self._limit and self._limit.parks(peer, **question)
                    connection.sendall(YES if parks else NO, socket.MSG_NOSIGNAL)
        with self.changed:
            peer.left_at = time.clock_gettime(time.CLOCK_BOOTTIME)
            self.changed.notify_all()

    def _receive(self, peer: Peer, message: Message | None, status: dict[str, Any]) -> None:
        if "exited" in status:
            self.exited(*status.pop("exited"))
        vars(peer).update(status)
        if message and message.get("steps"):
            peer.steps, message["steps"] = message["steps"], peer.earlier + message["steps"]
        if message:
            self.deliver(message)

    def exited(self, pid: int, code: int, with_torch: Iterable[tuple[int, str]] = (), why: str = WHY_UNWATCHED) -> None:
        """Record a script's end. `with_torch` has the pid and command of each of its processes that loaded torch."""
        self._exits.append((pid, code))
        watched = {peer.pid for peer in self.peers}
        for command in (command for each, command in with_torch if each not in watched and code >= 0):
            self.deliver({"notes": [f"`{one_line(command, 200)}` loaded torch and was not watched. {why}"]})

    def conclude(self) -> Outcome:
        """Call it once the job has ended. No message is delivered afterwards."""
        with self.changed:
            self.changed.wait_for(lambda: not any(peer.is_connected and peer.steps for peer in self.peers), 2)
            pid, code = next((each for each in self._exits if each[1]), (0, 0))
            limit = self._limit if self._limit and self._limit.has_killed else None
            is_unchecked = any(peer.steps and not peer.is_exiting for peer in self.peers)
            if code >= 0 and is_unchecked and not (limit and limit.is_stopped):  # which claims no more than it found
                self.deliver({"notes": [_MID_STEP if limit else _CUT_SHORT]})
            self._is_open = False
        raised = next((f"raised {peer.raised}" for peer in self.peers if peer.pid == pid and peer.raised), None)
        return Outcome(None if code == 0 else raised if raised and code > 0 else ending(code), was_killed=code < 0)


def setting_for(address: str, task: Task, is_limited: bool) -> str:
    """The value of `startup.VARIABLE`."""
    return f"{address} {'limited' if is_limited else 'unlimited'} {task.function} {task.argument}"
