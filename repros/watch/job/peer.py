"""What the collector knows of one process of the job."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Peer:
    pid: int
    earlier: int = 0  # the steps of the jobs that had ended when it started, as in a script that runs two in turn
    steps: int = 0
    left_at: float | None = None  # in seconds from boot
    # It sends these as its status:
    is_exiting: bool = False
    raised: str | None = None
    is_supervisor: bool = False  # of another rank under the same torchrun
    can_park: bool = False
    is_parked: bool = False
    ranks: int = 1  # of its process group, once it is parked

    @property
    def is_connected(self) -> bool:
        return self.left_at is None
