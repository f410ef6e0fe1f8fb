"""A worker's ranks: fresh for one trial, or kept for as long as they can be reset."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from repros.suite.execution import rank
from repros.suite.execution.forks import CallResult, ExpectedHang, Forks
from repros.suite.execution.machine import Placement
from repros.suite.execution.rank import RankSpec

_HOUSEKEEPING_SECONDS = 10.0


class Ranks:
    """Kept ranks also keep their process group, until a trial needs another placement."""

    def __init__(self, folder: Path, caller: Connection) -> None:
        self._forks = Forks(folder, caller)
        self._stores = (folder / f"store{number}" for number in itertools.count())
        self._specs: list[RankSpec] = []  # those of the last trial, while its processes live

    def run(
        self,
        task: Callable[[RankSpec], object],
        placement: Placement,
        *,
        keep: bool,
        modules: Sequence[str],
        timeout: float,
        is_fatal: Callable[[Any], bool],
        hang: ExpectedHang | None = None,
    ) -> list[CallResult]:
        """Call `task` on each rank. Kept ranks import `modules` first, and a reset leaves those imported."""
        if not keep or not self._are_reusable():
            self.close()
        if not self._specs or self._specs[0].placement != placement:
            if not self._leave_group():
                self.close()
            store = next(self._stores)
            self._specs = [RankSpec(index, placement, store) for index in range(len(placement.devices))]
        self._forks.send([partial(rank.run_task, task, spec, modules, keep) for spec in self._specs])
        calls = self._forks.collect(timeout, is_fatal, hang)
        if any(each.status != "finished" or is_fatal(each.value) for each in calls):
            self.close()
        elif keep:
            self._forks.send([partial(rank.reset, spec) for spec in self._specs])  # while the worker judges
        else:
            self._leave_group()
            self.close()
        return calls

    def _are_reusable(self) -> bool:
        resets = self._forks.collect(_HOUSEKEEPING_SECONDS, is_fatal=bool)
        return all(each.status == "finished" and not each.value for each in resets) and self._forks.are_alive

    def _leave_group(self) -> bool:
        """All ranks at once: one that left early would break a collective that a peer is still in."""
        self._forks.send([rank.leave_group for spec in self._specs if spec.placement.backend])
        return all(each.status == "finished" for each in self._forks.collect(_HOUSEKEEPING_SECONDS))

    def close(self) -> None:
        """End the processes. The next trial forks new ones."""
        # The next trial may need their GPU memory, or the whole of an exclusive GPU.
        self._forks.close(await_exit=any(spec.device.type == "cuda" for spec in self._specs))
        self._specs = []
