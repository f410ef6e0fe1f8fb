"""Watch a stretch of this process, such as one test, with every Python that it starts or forks meanwhile."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator

from repros.explainer.explanation import Explanation
from repros.explainer.job import member, startup
from repros.explainer.job.collector import Collector
from repros.explainer.runtime import patches
from repros.explainer.runtime.imports import AfterImport
from repros.explainer.settings import Settings

_OTHER_THREAD = "torch was first imported on another thread, so this process was not watched. Import it earlier."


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
def watching(settings: Settings, on_news: Callable[[Explanation], None]) -> Iterator[Explanation]:
    """It does not import torch, and begins when something else has. The explanation is whole once it has ended."""
    address, thread = f"repros-{uuid.uuid4().hex}", threading.current_thread()
    setting = f"{address} {settings}"

    def join(_: object) -> None:
        if threading.current_thread() is thread:
            stack.callback(member.join(setting, whole_process=False))
        else:
            collector.explanation.note(_OTHER_THREAD)

    def tell(is_news: bool) -> None:
        if is_news:
            on_news(collector.explanation)

    with Collector(address, settings.kinds, tell) as collector:
        try:
            with _passed_on(setting), contextlib.ExitStack() as stack:
                stack.callback(AfterImport("torch", join).cancel)
                yield collector.explanation
        finally:
            collector.conclude()
