"""Call functions in forked processes, and survive whatever they do."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from repros import files
from repros.exits import ending

T = TypeVar("T")
_TEARDOWN_SECONDS = 5.0
_DYING_SECONDS = 1.0
_LOG_BYTES = 8000


class Lost(Exception):
    """A process died or hung. `log` is the end of what it printed, its stack included."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


def _child(
    task: Callable[[], object], teardown: Callable[[], None], parent: Connection, inherited: list[Connection], log: Path
) -> None:
    for connection in inherited:  # held open here, they would hide the parent's death from both sides
        connection.close()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.enable()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        # Plain pickle: `send` would pass tensors through shared memory that dies with this process.
        parent.send_bytes(pickle.dumps(task()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    parent.recv_bytes()  # leaving early would break a collective that a peer is still in
    teardown()
    parent.close()


def _death(rank: int, process: BaseProcess, log: Path) -> Lost:
    process.join(_TEARDOWN_SECONDS)
    return Lost(f"rank {rank} {ending(process.exitcode or 0)} before it reported", files.tail(log, _LOG_BYTES))


def _hang(rank: int, process: BaseProcess, log: Path, timeout: float) -> Lost:
    if process.pid:
        os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.2)  # for the stack to reach the log
    message = f"rank {rank} timed out after {timeout:g} s; raise --timeout if it was only slow"
    return Lost(message, files.tail(log, _LOG_BYTES))


def run_forked(
    tasks: Sequence[Callable[[], T]],
    folder: Path,
    timeout: float,
    *,
    teardown: Callable[[], None] = lambda: None,
    is_decisive: Callable[[T], bool] = lambda _: False,
    caller: Any = None,
    await_exit: bool = True,
) -> list[T]:
    """Each task's result, or only the first that `is_decisive`, whose peers may never finish.

    `caller` is a connection that becomes readable only when whoever wanted the results has gone.
    Without `await_exit`, processes that have torn down are left to free their memory while the caller goes on.
    """
    context = multiprocessing.get_context("fork")
    deadline = time.monotonic() + timeout
    logs = [folder / f"rank{rank}.log" for rank in range(len(tasks))]
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    results: dict[int, T] = {}
    decisive: list[T] = []
    try:
        for task, log in zip(tasks, logs, strict=True):
            log.touch()
            ours, theirs = context.Pipe()
            inherited = [*pipes, ours] + [caller] * (caller is not None)
            process = context.Process(target=_child, args=(task, teardown, theirs, inherited, log))
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        while pending := [rank for rank in range(len(tasks)) if rank not in results]:
            watched = [pipes[rank] for rank in pending] + [caller] * (caller is not None)
            ready = wait(watched, max(0.0, deadline - time.monotonic()))
            if caller in ready:
                raise SystemExit
            if not ready:
                # A child of a dead rank can hold its pipe open.
                for rank in (rank for rank in pending if not processes[rank].is_alive()):
                    raise _death(rank, processes[rank], logs[rank])
                if decisive:
                    break
                raise _hang(pending[0], processes[pending[0]], logs[pending[0]], timeout)
            for rank in (rank for rank in pending if pipes[rank] in ready):
                try:
                    results[rank] = pickle.loads(pipes[rank].recv_bytes())
                except (EOFError, OSError):
                    raise _death(rank, processes[rank], logs[rank]) from None
            if decisive := list(filter(is_decisive, results.values())):
                # A dying rank makes its peers raise before it is gone, and its death is the cause.
                deadline = min(deadline, time.monotonic() + _DYING_SECONDS)
        if decisive:
            return decisive[:1]
        for pipe in pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(b"")
        torn_down = [pipe.poll(_TEARDOWN_SECONDS) for pipe in pipes]
        while all(torn_down) and not await_exit and processes:
            processes.pop().kill()  # multiprocessing reaps it when it starts the next one
        return [results[rank] for rank in range(len(tasks))]
    finally:
        for each in processes:
            each.kill()
            each.join()
            each.close()
        for pipe in pipes:
            pipe.close()
