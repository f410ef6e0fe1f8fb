"""Watch a stretch of this process, such as one test, with every Python that it starts or forks meanwhile."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator

from repros.base.errors import NoAnswer
from repros.explainer.explanation import Explanation
from repros.explainer.settings import Settings
from repros.watch import patches
from repros.watch.imports import AfterImport
from repros.watch.job import member, startup
from repros.watch.job.collector import ESCAPED, Collector
from repros.watch.job.processes import Census

_OTHER_THREAD = "torch was first imported on another thread, so this process was not watched. Import it earlier."
_NOT_PASSED_ON = "It was started by something that may outlast a watch, such as a fixture that tests share."


@contextlib.contextmanager
def _passed_on(setting: str) -> Iterator[None]:
    """It puts back only its own two variables, since what is watched may mean to set others for good."""
    before = {name: os.environ.get(name) for name in (startup.VARIABLE, "PYTHONPATH")}
    ours = startup.with_watch({"PYTHONPATH": before["PYTHONPATH"] or ""}, setting)
    os.environ.update(ours)
    try:
        with contextlib.ExitStack() as stack:
            patches.apply(stack, [(subprocess.Popen, "_execute_child", startup.passing_on(subprocess, setting))])
            yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) == ours[name]:
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})


@contextlib.contextmanager
def watching(
    settings: Settings, on_news: Callable[[Explanation], None], lingering: contextlib.ExitStack, children: bool = True
) -> Iterator[Explanation]:
    """It does not import torch, and begins when something else has. The explanation is whole once it has ended.

    `lingering` undoes the patches and the variables. What saved and replaced one of them must have put it back by then.
    """
    address, thread = f"repros-{uuid.uuid4().hex}", threading.current_thread()
    setting, census = f"{address} {settings}", Census(os.getpid(), only_new=True)

    def join(_: object) -> None:
        if threading.current_thread() is thread:
            stack.callback(member.join(setting, lingering))
        else:
            collector.explanation.note(_OTHER_THREAD)

    def tell(is_news: bool) -> None:
        if is_news:
            on_news(collector.explanation)

    try:
        collector = Collector(address, settings.kinds, tell)
    except (OSError, RuntimeError) as error:  # many test suites forbid sockets
        raise NoAnswer(f"explain needs a local Unix socket, and got none: {error}") from None
    if children:
        lingering.enter_context(_passed_on(setting))
    with collector:
        try:
            with census.taken(), contextlib.ExitStack() as stack:
                stack.callback(AfterImport("torch", join).cancel)
                yield collector.explanation
        finally:
            collector.ended(os.getpid(), 0, census.with_torch.items(), ESCAPED if children else _NOT_PASSED_ON)
            collector.conclude()
