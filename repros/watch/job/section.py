"""Watch a section of this process, such as one test, with every Python that it starts or forks meanwhile."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
from collections.abc import Callable, Iterator

from repros.watch import patches
from repros.watch.imports import AfterImport
from repros.watch.job import polling, process, startup
from repros.watch.job.collector import WHY_UNWATCHED, Collector, Task
from repros.watch.job.link import Message, broken

_OTHER_THREAD = "torch was first imported on another thread, so this process was not watched. Import it earlier."
_NOT_PASSED_ON = "It was started by something that may outlast a watch, such as a fixture that tests share."
_NO_SOCKET = "Nothing was watched, for want of a local Unix socket (pytest-socket allows one with --allow-unix-socket)"


@contextlib.contextmanager
def _children_watched(setting: str) -> Iterator[None]:
    """It restores only its own two variables, since the section's changes to others may be meant to last."""
    before = {name: os.environ.get(name) for name in (startup.VARIABLE, "PYTHONPATH")}
    ours = startup.with_watch({"PYTHONPATH": before["PYTHONPATH"] or ""}, setting)
    os.environ.update(ours)
    try:
        with contextlib.ExitStack() as stack:
            execute = startup.watching_children(subprocess.Popen._execute_child, setting)  # type: ignore[attr-defined]
            stack.enter_context(patches.replaced(subprocess.Popen, "_execute_child", execute))
            yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) == ours[name]:
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})


def _start(collector: Collector, stack: contextlib.ExitStack, cleanup: contextlib.ExitStack, children: bool) -> None:
    thread, why = threading.current_thread(), WHY_UNWATCHED if children else _NOT_PASSED_ON
    with_torch: dict[int, str] = {}

    def enter(_: object) -> None:
        if threading.current_thread() is thread:
            entered = process.enter(collector.setting, is_whole=False)
            stack.callback(entered.end)
            cleanup.callback(entered.unpatch)
        else:
            collector.deliver({"notes": [_OTHER_THREAD]})

    stack.enter_context(collector)
    stack.callback(collector.conclude)
    stack.callback(lambda: collector.exited(os.getpid(), 0, with_torch.items(), why))
    with_torch = stack.enter_context(polling.torch_processes(os.getpid(), only_new=True))
    if children:
        cleanup.enter_context(_children_watched(collector.setting))
    stack.callback(AfterImport("torch", enter).cancel)


@contextlib.contextmanager
def watching(
    task: Task, on_message: Callable[[Message], None], cleanup: contextlib.ExitStack, children: bool = True
) -> Iterator[None]:
    """It does not import torch, and begins when something else has. All messages have come once the block has ended.

    `cleanup` undoes the patches and the variables. Close it after whatever replaced one of them has restored that.
    """
    with contextlib.ExitStack() as stack:
        what = _NO_SOCKET  # many test suites forbid sockets
        try:
            collector, what = Collector(task, on_message), "This process was not watched"
            _start(collector, stack, cleanup, children)
        except Exception as error:
            on_message(broken(what, error))
        yield
