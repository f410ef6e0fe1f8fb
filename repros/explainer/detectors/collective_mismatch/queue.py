"""What a rank has issued and not seen finished, and whether it has moved since.

NCCL's calls return once they are queued. A rank that hangs in one therefore waits at some later line, such as
`loss.item()`, and all that shows is that it stays there.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import NamedTuple

import torch

from repros.watch.api import Watch, events, position_of_thread, unobserved


class _Issued(NamedTuple):
    group: str
    number: int
    is_queued: bool
    waits: int  # how many had returned by then


class Queue:
    def __init__(self, most: int) -> None:
        self._issued: deque[_Issued] = deque(maxlen=most)
        self._waits = 0
        self._issuer = 0  # the thread of the latest
        self._device: torch.device | None = None  # of the latest that was queued
        self._position: object = None
        self._moved_at = time.monotonic()

    def add(self, number: int, collective: events.Collective) -> None:
        if collective.is_queued:
            self._device = collective.tensors[0].device
        if collective.is_queued or collective.is_wait_seen:
            self._issued.append(_Issued(collective.group.name, number, collective.is_queued, self._waits))
        self._issuer, self._position = threading.get_ident(), None

    def waited(self) -> None:
        self._waits += 1

    def step_ended(self, watch: Watch) -> None:
        """A read from the device returns only once its queue has run."""
        if self._device is not None and watch.can_use_tensors():
            with unobserved():
                watch.read_later([torch.zeros((), device=self._device)], lambda _: self._issued.clear())
            self._device = None

    def stuck_after(self, seconds: float) -> list[tuple[str, int]]:
        """Nothing, unless the job has been inside one call for that long. Ask a few times a second."""
        position, now = (
            (position_of_thread(threading.main_thread().ident), position_of_thread(self._issuer)),
            time.monotonic(),
        )
        if position != self._position:
            self._position, self._moved_at = position, now
        if now - self._moved_at < seconds:
            return []
        return [(each.group, each.number) for each in list(self._issued) if each.is_queued or each.waits == self._waits]
