"""Forked processes that call the functions sent to them. Whatever they do, the caller survives and is told."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

import torch

from repros.base import files
from repros.base.exits import ending
from repros.suite.execution.stalls import SAMPLE_SECONDS, Frames, Sleep, frames_in
from repros.suite.execution.wire import dumps, loads

_EXIT_SECONDS = 5.0
_DYING_SECONDS = 1.0
_LOG_BYTES = 8000
_STACK_BYTES = files.MIB
_FATAL = "Fatal Python error"


@dataclass(frozen=True)
class Ending:
    """What became of one call.

    It `hung` if its time ran out, and is `stuck` if it sleeps just where the caller foresaw. It was `abandoned` if a
    peer's ending made waiting for it pointless.
    """

    how: Literal["finished", "raised", "hung", "stuck", "died", "abandoned"]
    value: Any = None
    detail: str = ""
    log: str = ""  # the traceback, or the end of what the process printed, its stack included
    frames: Frames = ()  # where it was, if it did not return
    code: int = 0  # if it died

    @property
    def is_lost(self) -> bool:
        return self.how in ("raised", "hung", "stuck", "died")


@dataclass(frozen=True)
class Stall:
    """A hang that is foreseen: once all that have not finished have slept for `seconds`, `fits` is asked."""

    seconds: float
    fits: Callable[[Sequence[Ending]], bool]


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
    os._exit(0)  # a thread or a process group that is left could hold up an orderly exit for good


def _answer(request: bytes) -> bytes:
    try:
        return dumps(Ending("finished", loads(request)()))
    except BaseException as error:
        return dumps(Ending("raised", detail=f"raised {type(error).__name__}: {error}", log=traceback.format_exc()))


def _death(child: _Child) -> Ending:
    child.process.join(_EXIT_SECONDS)
    code, frames = child.process.exitcode or 0, frames_in(files.tail(child.log, _STACK_BYTES).rpartition(_FATAL)[2])
    return Ending("died", None, f"{ending(code)} before it reported", files.tail(child.log, _LOG_BYTES), frames, code)


def _interrupted(children: Sequence[_Child], how: Literal["hung", "stuck"], detail: str = "") -> dict[_Child, Ending]:
    """Have each print where it is."""
    sizes = {child: child.log.stat().st_size for child in children}
    for child in children:
        if child.process.pid:
            os.kill(child.process.pid, signal.SIGUSR1)
    time.sleep(0.2)  # for the stacks to reach the logs
    added = {
        child: files.tail(child.log, min(child.log.stat().st_size - sizes[child], _STACK_BYTES)) for child in sizes
    }
    return {
        child: Ending(how, None, detail, files.tail(child.log, _LOG_BYTES), frames_in(added[child])) for child in sizes
    }


class _StallWatch:
    def __init__(self, children: Sequence[_Child], stall: Stall) -> None:
        self._stall = stall
        self._sleeps = {child: Sleep(child.process.pid or 0, stall.seconds) for child in children}

    def stuck(self, endings: dict[_Child, Ending]) -> dict[_Child, Ending]:
        """Those that lack an ending, if they are in the foreseen hang. Otherwise they may yet wake."""
        pending = {child: sleep for child, sleep in self._sleeps.items() if child not in endings}
        for sleep in pending.values():
            sleep.sample()
        if not all(sleep.is_deep for sleep in pending.values()):
            return {}
        stuck = _interrupted(list(pending), "stuck")
        return stuck if self._stall.fits([(endings | stuck)[child] for child in self._sleeps]) else {}


def _receive(child: _Child) -> Ending:
    try:
        received: Ending = loads(child.pipe.recv_bytes())
    except (EOFError, OSError):
        return _death(child)
    return received


class Processes:
    """`caller` is a connection that becomes readable only when whoever wanted the results has gone."""

    def __init__(self, folder: Path, caller: Connection) -> None:
        self._folder, self._caller = folder, caller
        self._children: list[_Child] = []
        self._called: list[_Child] = []

    def _fork(self) -> None:
        gc.freeze()  # or the child's collector would copy every page of torch's objects
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        log = self._folder / f"rank{len(self._children)}.log"
        log.touch()
        inherited = [self._caller, ours, *(child.pipe for child in self._children)]
        process = context.Process(target=_serve, args=(theirs, inherited, log))
        process.start()
        theirs.close()
        self._children.append(_Child(process, ours, log))

    @property
    def are_alive(self) -> bool:
        return all(child.process.is_alive() for child in self._children)

    def send(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Have the first process call the first task, and so on. Those that are lacking are forked."""
        while len(self._children) < len(tasks):
            self._fork()
        self._called = self._children[: len(tasks)]
        for child, task in zip(self._called, tasks, strict=True):
            child.log.write_bytes(b"")
            with contextlib.suppress(OSError):  # `collect` tells of its death
                child.pipe.send_bytes(dumps(task))

    def collect(
        self, timeout: float, is_decisive: Callable[[Any], bool] = lambda _: False, stall: Stall | None = None
    ) -> list[Ending]:
        """How the calls last sent ended. The peers of one that is lost, or whose value `is_decisive`, may never end."""
        children, self._called = self._called, []
        deadline, decided = time.monotonic() + timeout, False
        endings: dict[_Child, Ending] = {}
        watch = stall and _StallWatch(children, stall)
        while pending := [child for child in children if child not in endings]:
            left = max(0.0, deadline - time.monotonic())
            ready = wait(
                [self._caller, *(child.pipe for child in pending)], min(left, SAMPLE_SECONDS) if watch else left
            )
            if self._caller in ready:
                raise SystemExit
            if watch and left and not ready:
                endings |= watch.stuck(endings)
                continue
            if not ready:
                endings |= self._overdue(pending, None if decided else timeout)
                break
            endings |= {child: _receive(child) for child in pending if child.pipe in ready}
            if any(each.how == "died" for each in endings.values()):
                break
            if decided := any(each.is_lost or is_decisive(each.value) for each in endings.values()):
                # A dying rank makes its peers raise before it is gone, and its death is the cause.
                deadline = min(deadline, time.monotonic() + _DYING_SECONDS)
        return [endings.get(child, Ending("abandoned")) for child in children]

    @staticmethod
    def _overdue(pending: Sequence[_Child], timeout: float | None) -> dict[_Child, Ending]:
        # A child of a dead rank can hold its pipe open.
        dead = {child: _death(child) for child in pending if not child.process.is_alive()}
        if dead or timeout is None:
            return dead
        return _interrupted(pending, "hung", f"timed out after {timeout:g} s; raise --timeout if it was only slow")

    def close(self, await_exit: bool = True) -> None:
        """Without `await_exit`, they free their memory while the caller goes on, and the next fork reaps them."""
        children, self._children, self._called = self._children, [], []
        for child in children:
            child.process.kill()
            child.pipe.close()
        if await_exit:
            for child in children:
                child.process.join()
