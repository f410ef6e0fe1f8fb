"""A process's connection to the collector: JSON lines on an abstract Unix socket, which needs no folder.

It imports nothing of this package, so that `startup` can report that the package does not import.
"""

from __future__ import annotations

import _socket  # many test suites replace `socket.socket`, and gevent does
import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Iterator
from json import dumps  # by name, so that a test that mocks `json.dumps` does not affect us
from typing import Any

Message = dict[str, Any]
YES, NO = b"!", b"\n"  # the collector's replies
_TIMEOUT_SECONDS = 30
_links: weakref.WeakSet[Link] = weakref.WeakSet()


def broken(what: str, error: BaseException) -> Message:
    """The message for an error of ours."""
    return {"notes": [f"{what}: {traceback.format_exception_only(error)[-1].strip()}"], "broken": True}


def _after_fork() -> None:
    for link in list(_links):
        link._lock = threading.RLock()  # the thread that held it is gone
        link.close()


os.register_at_fork(after_in_child=_after_fork)


class Link:
    """It connects when it first sends, so a fork that sends nothing is never seen. It raises no `Exception`."""

    def __init__(self, address: str) -> None:
        self._address = "\0" + address
        self._socket: _socket.socket | None = None
        self._lock, self._inode, self.has_failed, self._reply = threading.RLock(), 0, False, NO
        _links.add(self)

    @property
    def is_open(self) -> bool:
        """A job may close every descriptor, as a daemon does, and then get our number for a file of its own."""
        if (socket := self._socket) is None:
            return False
        with contextlib.suppress(OSError):
            if os.fstat(socket.fileno()).st_ino == self._inode:
                return True
        socket.detach()
        self._socket = None
        return False

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self.is_open and self._socket:
                self._socket.close()
            self._socket = None

    def _connected(self) -> _socket.socket:
        if not (self.is_open and self._socket):
            self._socket = _socket.socket(_socket.AF_UNIX)
            self._inode = os.fstat(self._socket.fileno()).st_ino
            self._socket.settimeout(_TIMEOUT_SECONDS)
            self._socket.connect(self._address)
        return self._socket

    def send(self, message: Message | None = None, *, wait: bool = True, **status: object) -> bool:
        """Whether it was sent. With `wait`, it returns once the callback has run, so a kill cannot lose it.

        `status` is for the collector itself.
        """
        try:
            line = dumps({"message": message, "wait": wait, "status": status})
        except Exception as error:
            self.send(broken("A message was lost", error))
            return False
        with self._lock:
            try:
                if not self.has_failed:
                    socket = self._connected()
                    socket.sendall(f"{line}\n".encode(), _socket.MSG_NOSIGNAL)
                    self._reply = socket.recv(1) if wait else NO
                    self.has_failed = not self._reply
            except OSError:
                self.has_failed = True
            return not self.has_failed

    def ask(self, **question: object) -> bool:
        """Whether the job's limit has this process end here. The keywords are those of `Limit.parks`."""
        with self._lock:
            return self.send(question=question) and self._reply == YES

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """An error in the block goes to the collector, and not to the job."""
        try:
            yield
        except Exception as error:
            self.send(broken(what, error))
