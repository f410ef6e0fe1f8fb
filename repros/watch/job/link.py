"""The line from a process of the job to the collector: JSON lines on a socket that needs no folder."""

from __future__ import annotations

import json
import os
import socket
import threading
import weakref
from typing import Any

_PATIENCE = 30  # seconds
_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _forked() -> None:
    for link in list(_links):
        link.forked()


os.register_at_fork(after_in_child=_forked)


class Link:
    def __init__(self, address: str) -> None:
        self._address = "\0" + address
        self._socket: socket.socket | None = None
        self._lock, self._is_broken = threading.RLock(), False
        _links.add(self)

    def forked(self) -> None:
        self._lock = threading.RLock()
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = None

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def send(self, message: dict[str, Any], wait: bool = True) -> bool:
        """Whether it went. With `wait`, it has by then been printed and saved, so a kill cannot lose it."""
        with self._lock:
            if self._is_broken:
                return False
            try:
                if self._socket is None:
                    self._socket = socket.socket(socket.AF_UNIX)
                    self._socket.settimeout(_PATIENCE)
                    self._socket.connect(self._address)
                self._socket.sendall(json.dumps({**message, "wait": wait}).encode() + b"\n", socket.MSG_NOSIGNAL)
                self._is_broken = wait and not self._socket.recv(1)
            except OSError:
                self._is_broken = True
            return not self._is_broken
