"""Clean up after this process even if it is killed."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def guarding(rescue: Sequence[str]) -> Iterator[Callable[[int], object]]:
    """A shell runs `rescue` if its pipe closes because we were killed. Yields the way to add a pid to that command."""
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r pid; read -r _ || exec "$@" $pid', "watchdog", *rescue],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            pipe = shell.stdin
            assert pipe is not None
            yield lambda pid: os.write(pipe.fileno(), f"{pid}\n".encode())
        finally:
            shell.kill()
