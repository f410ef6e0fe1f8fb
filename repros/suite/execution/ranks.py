"""A worker's ranks: fresh for one trial, or kept for as long as they stay sound."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from repros.suite.execution import rank
from repros.suite.execution.placement import Placement
from repros.suite.execution.processes import Ending, Processes, Stall
from repros.suite.execution.rank import Seat

_HOUSEKEEPING_SECONDS = 10.0


class Ranks:
    """The same processes serve every kept trial, and the same group every run of trials with one placement."""

    def __init__(self, folder: Path, caller: Connection) -> None:
        self._processes = Processes(folder, caller)
        self._stores = (folder / f"store{number}" for number in itertools.count())
        self._seats: list[Seat] = []  # those of the last trial, while its processes live

    def run(
        self,
        task: Callable[[Seat], object],
        placement: Placement,
        *,
        keep: bool,
        modules: Sequence[str],
        timeout: float,
        is_decisive: Callable[[Any], bool],
        stall: Stall | None = None,
    ) -> list[Ending]:
        """Call `task` on each rank. Kept ranks import `modules` for good."""
        if not keep or not self._are_sound():
            self.dismiss()
        if not self._seats or self._seats[0].placement != placement:
            if not self._leave_group():
                self.dismiss()
            store = next(self._stores)
            self._seats = [Seat(index, placement, store) for index in range(len(placement.devices))]
        self._processes.send([partial(rank.work, task, seat, modules, keep) for seat in self._seats])
        endings = self._processes.collect(timeout, is_decisive, stall)
        if any(each.how != "finished" or is_decisive(each.value) for each in endings):
            self.dismiss()
        elif keep:
            self._processes.send([partial(rank.tidy, seat) for seat in self._seats])  # while the worker judges
        else:
            self._leave_group()
            self.dismiss()
        return endings

    def _are_sound(self) -> bool:
        tidied = self._processes.collect(_HOUSEKEEPING_SECONDS, is_decisive=bool)
        return all(each.how == "finished" and not each.value for each in tidied) and self._processes.are_alive

    def _leave_group(self) -> bool:
        """All at once and only now: a rank that left early would break a collective that a peer is still in."""
        self._processes.send([rank.leave_group for seat in self._seats if seat.placement.backend])
        return all(each.how == "finished" for each in self._processes.collect(_HOUSEKEEPING_SECONDS))

    def dismiss(self) -> None:
        """End the processes. The next trial forks new ones."""
        # The next trial may need their GPU memory, or the whole of an exclusive card.
        self._processes.close(await_exit=any(seat.device.type == "cuda" for seat in self._seats))
        self._seats = []
