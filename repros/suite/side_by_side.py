"""Run trials on several workers at once."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait

from repros.suite.catalog.trial import Trial
from repros.suite.execution.link import Link
from repros.suite.execution.machine import Machine
from repros.suite.execution.placement import EXCLUSIVE_GPUS_PER_WORKER
from repros.suite.results import Result
from repros.suite.runner import Suite, by_group

MOST_WORKERS = 8  # for `auto`. Each further one costs memory, and spends longer warming up than working


def workers_for(machine: Machine, trials: Sequence[Trial], asked: int | None) -> int:
    """`asked` is None for `auto`. Exclusive GPUs cannot be shared, whatever was asked."""
    workers = min(len(trials), asked or min(MOST_WORKERS, machine.room_for_workers()))
    if not machine.exclusive:
        return workers
    if any(trial.setup.ranks > EXCLUSIVE_GPUS_PER_WORKER for trial in trials):
        return 1
    return min(workers, machine.room_for_workers())


def run_side_by_side(suite: Suite, trials: Sequence[Trial], workers: int) -> Generator[tuple[int, Result], None, None]:
    """Each result as it arrives, with its trial's position. Closing this ends the workers that it added."""
    positions = {id(trial): position for position, trial in enumerate(trials)}
    waiting = deque(by_group(trials))
    busy: dict[Link, tuple[Suite, Trial]] = {}

    def give_work(idle: Suite) -> None:
        if waiting:
            trial = waiting.popleft()
            busy[idle.start(trial)] = idle, trial

    with contextlib.ExitStack() as stack:
        if workers > 1:
            suite.preload(trials)
        for each in [suite, *(stack.enter_context(suite.fork(slot)) for slot in range(1, workers))]:
            give_work(each)
        while busy:
            patience = min(link.deadline for link in busy) - time.monotonic()
            ready = wait([link.connection for link in busy], max(0.0, patience))
            for link in [link for link in busy if link.connection in ready or link.deadline <= time.monotonic()]:
                each, trial = busy.pop(link)
                result = each.finish()
                give_work(each)
                yield positions[id(trial)], result
