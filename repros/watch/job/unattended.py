"""Run a job under a task with no terminal, and keep its output."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from repros.base import processes
from repros.base.errors import WrongCall
from repros.base.processes import Finished
from repros.watch.job import polling, startup
from repros.watch.job.collector import Collector, Task
from repros.watch.job.limit import Limit
from repros.watch.job.link import Message
from repros.watch.job.peer import Peer


def run(
    words: Sequence[str],
    variables: Mapping[str, str],
    task: Task,
    on_message: Callable[[Message], None],
    limit: Limit,
    timeout: float,
) -> tuple[Finished, list[Peer]]:
    with Collector(task, on_message, limit=limit) as collector:
        ours = {startup.VARIABLE: collector.setting, "PYTHONUNBUFFERED": "1"}
        kill = functools.partial(processes.kill_quietly, startup.VARIABLE, collector.setting)
        with polling.repeating(lambda: limit.enforce(collector.peers, kill)):
            try:
                finished = processes.run(words, startup.with_watch({**variables, **ours}, collector.setting), timeout)
            except OSError as error:
                if error.filename != words[0]:
                    raise
                raise WrongCall(f"Cannot run {error.filename}: {error.strerror}. Check its first line.") from None
        collector.conclude()
    return finished, collector.peers
