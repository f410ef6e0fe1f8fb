"""Forked processes that call the functions sent to them. The parent survives whatever they do."""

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
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, cast

import torch

from repros.base import files
from repros.base.exits import ending
from repros.base.text import last_part
from repros.suite.execution.pickling import dumps
from repros.suite.execution.stalls import SAMPLE_SECONDS, Frames, SleepMonitor, frames_in

_EXIT_SECONDS = 5.0
_DYING_SECONDS = 1.0
_LOG_CHARACTERS = 8000
_STACK_BYTES = files.MIB
_FATAL = "Fatal Python error"


@dataclass(frozen=True)
class CallResult:
    """What became of one call.

    It is `timed-out` if its time ran out, and `hung` if it sleeps just where an `ExpectedHang` says. It is `abandoned`
    if a peer failed, so that it might never have returned.
    """

    status: Literal["finished", "raised", "timed-out", "hung", "died", "abandoned"]
    value: Any = None
    detail: str = ""
    log: str = ""  # the traceback, or the end of what the process printed, its stack included
    frames: Frames = ()  # where it was, if it did not return
    code: int = 0  # if it died

    @property
    def failed(self) -> bool:
        return self.status in ("raised", "timed-out", "hung", "died")


@dataclass(frozen=True)
class ExpectedHang:
    """Once every unfinished process has slept for `seconds`, `fits` decides whether this is the hang."""

    seconds: float
    fits: Callable[[Sequence[CallResult]], bool]


@dataclass(frozen=True)
class _Child:
    process: BaseProcess
    pipe: Connection
    log: Path


def print_to(log: str | Path) -> None:
    """Send all of this process's output there, that of C++ too."""
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)


def _serve(parent: Connection, inherited: Sequence[Connection], log: Path) -> None:
    for connection in inherited:  # held open here, they would hide the parent's death from both sides
        connection.close()
    print_to(log)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.enable()
    # torch rebuilds its thread pool on first use after a fork, and aborts if two of autograd's threads do that at once.
    torch.set_num_threads(torch.get_num_threads())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            parent.send_bytes(_answer(parent.recv_bytes()))
    os._exit(0)  # a thread or a process group that is left could hold up an orderly exit forever


def _answer(request: bytes) -> bytes:
    try:
        return dumps(CallResult("finished", pickle.loads(request)()))
    except BaseException as error:
        return dumps(CallResult("raised", detail=f"raised {type(error).__name__}: {error}", log=traceback.format_exc()))


def _end_of(log: Path) -> str:
    return last_part(files.tail(log, _STACK_BYTES), _LOG_CHARACTERS)


def _death(child: _Child) -> CallResult:
    child.process.join(_EXIT_SECONDS)
    code, log = child.process.exitcode or 0, _end_of(child.log)
    frames = frames_in(files.tail(child.log, _STACK_BYTES).rpartition(_FATAL)[2])
    return CallResult("died", None, f"{ending(code)} before it reported", log, frames, code)


def _with_stacks(children: Sequence[_Child], result: CallResult) -> dict[_Child, CallResult]:
    """`result` for each child, with the stack that it prints on SIGUSR1."""
    sizes = {child: child.log.stat().st_size for child in children}
    for child in children:
        if child.process.pid:
            os.kill(child.process.pid, signal.SIGUSR1)
    time.sleep(0.2)  # for the stacks to reach the logs
    results = {}
    for child, size in sizes.items():
        stack = files.tail(child.log, min(child.log.stat().st_size - size, _STACK_BYTES))
        results[child] = replace(result, log=_end_of(child.log), frames=frames_in(stack))
    return results


def _hung(
    hang: ExpectedHang, monitors: dict[_Child, SleepMonitor], calls: dict[_Child, CallResult]
) -> dict[_Child, CallResult]:
    """The unfinished children, if they are in the expected hang. Otherwise they may yet wake."""
    blocked = {child: monitor.sample() for child, monitor in monitors.items() if child not in calls}
    hung = _with_stacks(list(blocked), CallResult("hung")) if all(blocked.values()) else {}
    return hung if hung and hang.fits([(calls | hung)[child] for child in monitors]) else {}


def _receive(child: _Child) -> CallResult:
    try:
        return cast(CallResult, pickle.loads(child.pipe.recv_bytes()))
    except (EOFError, OSError):
        return _death(child)


class Forks:
    """`caller` is a connection that becomes readable only when whoever wanted the results has gone."""

    def __init__(self, folder: Path, caller: Connection) -> None:
        self._folder, self._caller = folder, caller
        self._children: list[_Child] = []
        self._called: list[_Child] = []

    def _fork(self) -> None:
        gc.freeze()  # or the child's collector would copy every page of torch's objects
        context = multiprocessing.get_context("fork")
        parent_end, child_end = context.Pipe()
        log = self._folder / f"rank{len(self._children)}.log"
        log.touch()
        inherited = [self._caller, parent_end, *(child.pipe for child in self._children)]
        process = context.Process(target=_serve, args=(child_end, inherited, log))
        process.start()
        child_end.close()
        self._children.append(_Child(process, parent_end, log))

    @property
    def are_alive(self) -> bool:
        return all(child.process.is_alive() for child in self._children)

    def send(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Have the first process call the first task, and so on. Missing processes are forked."""
        while len(self._children) < len(tasks):
            self._fork()
        self._called = self._children[: len(tasks)]
        for child, task in zip(self._called, tasks, strict=True):
            child.log.write_bytes(b"")
            with contextlib.suppress(OSError):  # `collect` reports its death
                child.pipe.send_bytes(dumps(task))

    def collect(
        self, timeout: float, is_fatal: Callable[[Any], bool] = lambda _: False, hang: ExpectedHang | None = None
    ) -> list[CallResult]:
        """Wait for the calls last sent. If one fails, or its value `is_fatal`, its peers get only a moment more."""
        children, self._called = self._called, []
        deadline, is_aborted = time.monotonic() + timeout, False
        calls: dict[_Child, CallResult] = {}
        monitors = {child: SleepMonitor(child.process.pid or 0, hang.seconds) for child in children} if hang else {}
        while pending := [child for child in children if child not in calls]:
            left = max(0.0, deadline - time.monotonic())
            pipes = [child.pipe for child in pending]
            ready = wait([self._caller, *pipes], min(left, SAMPLE_SECONDS) if hang else left)
            if self._caller in ready:
                raise SystemExit
            if hang and left and not ready:
                calls |= _hung(hang, monitors, calls)
                continue
            if not ready:
                calls |= self._overdue(pending, None if is_aborted else timeout)
                break
            calls |= {child: _receive(child) for child in pending if child.pipe in ready}
            if any(each.status == "died" for each in calls.values()):
                break
            if is_aborted := any(each.failed or is_fatal(each.value) for each in calls.values()):
                # A dying rank makes its peers raise before it is gone, and its death is the cause.
                deadline = min(deadline, time.monotonic() + _DYING_SECONDS)
        return [calls.get(child, CallResult("abandoned")) for child in children]

    @staticmethod
    def _overdue(pending: Sequence[_Child], timeout: float | None) -> dict[_Child, CallResult]:
        # A child of a dead rank can hold its pipe open.
        dead = {child: _death(child) for child in pending if not child.process.is_alive()}
        if dead or timeout is None:
            return dead
        detail = f"timed out after {timeout:g} s; raise --timeout if it was only slow"
        return _with_stacks(pending, CallResult("timed-out", detail=detail))

    def close(self, await_exit: bool = True) -> None:
        """Without `await_exit`, they free their memory while the caller goes on, and the next fork reaps them."""
        children, self._children, self._called = self._children, [], []
        for child in children:
            child.process.kill()
            child.pipe.close()
        if await_exit:
            for child in children:
                child.process.join()
