"""Run trials on several workers at once."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait

from repros.suite.catalog.trial import Trial
from repros.suite.execution.machine import EXCLUSIVE_GPUS_PER_WORKER, Machine
from repros.suite.results import Result
from repros.suite.runner import Suite, by_group
from repros.suite.runner.worker_process import WorkerProcess

MOST_WORKERS = 8  # for `auto`. Each further one costs memory, and spends longer warming up than working
TRIALS_PER_IMPORT = 10  # about as many built-in trials run in the time that libraries and the compiler take to import
_Work = Generator[WorkerProcess | tuple[int, Result], None, None]  # a worker to wait for, or a result


def workers_for(machine: Machine, trials: Sequence[Trial], asked: int | None) -> int:
    """`asked` is None for `auto`. Exclusive GPUs cannot be shared, whatever was asked."""
    workers = min(len(trials), asked or min(MOST_WORKERS, machine.room_for_workers()))
    if not machine.exclusive:
        return workers
    if any(trial.setup.ranks > EXCLUSIVE_GPUS_PER_WORKER for trial in trials):
        return 1
    return min(workers, machine.room_for_workers())


def _has_slow_imports(trial: Trial) -> bool:
    return bool(trial.libraries) or trial.compiles


def _wait_for_any(workers: Sequence[WorkerProcess]) -> list[WorkerProcess]:
    """Those that have replied, or are out of time."""
    seconds = min(worker.deadline for worker in workers) - time.monotonic()
    readable = wait([worker.connection for worker in workers], max(0.0, seconds))
    return [worker for worker in workers if worker.connection in readable or worker.deadline <= time.monotonic()]


def run_side_by_side(suite: Suite, trials: Sequence[Trial], workers: int) -> Generator[tuple[int, Result], None, None]:
    """Each result as it arrives, with its trial's position. Closing this ends the workers that it added.

    Importing libraries and the compiler takes seconds. The first worker does that and starts with the trials that need
    them, while the others already run trials from the other end of the queue. The compiled trials come first of all,
    since each worker that takes one pays for a first compilation.
    """
    heavy = sorted((t for t in trials if _has_slow_imports(t)), key=lambda t: (not t.compiles, t.setup.ranks))
    light = by_group(t for t in trials if not _has_slow_imports(t))
    queue, positions = deque([*heavy, *light]), {id(trial): position for position, trial in enumerate(trials)}

    def work_through(each: Suite) -> _Work:
        while queue:
            is_near_end = len(queue) <= TRIALS_PER_IMPORT and queue[-1].is_built_in
            if each is not suite and is_near_end and _has_slow_imports(queue[-1]):
                return  # the first worker will be done before this one could import
            trial = queue.popleft() if each is suite else queue.pop()
            for step in each.running(trial):
                yield (positions[id(trial)], step) if isinstance(step, Result) else step

    with contextlib.ExitStack() as stack:
        suite.preload(light)
        suites = [suite, *(stack.enter_context(suite.fork(slot)) for slot in range(1, workers))]
        suite.preload(heavy)
        ready = [stack.enter_context(contextlib.closing(work_through(each))) for each in suites]
        busy: dict[WorkerProcess, _Work] = {}
        while ready or busy:
            for work in ready:
                for step in work:
                    if isinstance(step, WorkerProcess):
                        busy[step] = work
                        break
                    yield step
            ready = [busy.pop(worker) for worker in _wait_for_any(list(busy))] if busy else []
