"""One release's results so far, kept so that an interrupted matrix can be resumed."""

from __future__ import annotations

import contextlib
import fcntl
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from repros.base import files
from repros.base.errors import WrongCall
from repros.releases.matrix.inputs import first_change
from repros.suite.report import result_file
from repros.suite.results import Batch


class Progress:
    """The first command to open it holds its lock until `stack` closes. For any other, it does nothing."""

    def __init__(self, stem: Path, stack: contextlib.ExitStack) -> None:
        self._results, self._inputs = stem.with_suffix(".json"), stem.with_suffix(".stamps")
        self._stamps: dict[str, str] = {}  # when each result came
        self._is_ours = False
        with contextlib.suppress(OSError):  # held by a live run; or there is no room, and nothing to resume from
            fcntl.flock(stack.enter_context(stem.with_suffix(".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._is_ours = True

    def begin(self, inputs: Mapping[str, str | None], resume: bool, on_status: Callable[[str], None]) -> Batch | None:
        """The saved results, if they may be reused."""
        if not self._is_ours:
            return None
        with contextlib.suppress(WrongCall, ValueError):  # nothing was saved, or it is damaged
            if resume:
                (batch,) = result_file.load(self._results)
                change = first_change(json.loads(files.read_bytes(self._inputs, result_file.SIZE_LIMIT)), inputs)
                if change is None:
                    return replace(batch, results=[result for result in batch.results if not result.unanswered])
                on_status(f"not resuming the interrupted run, since {change} has changed")
        self.discard()
        with contextlib.suppress(WrongCall):
            files.write_text(self._inputs, json.dumps(inputs))
        return None

    def save(self, batch: Batch) -> None:
        if self._is_ours:
            now = datetime.now().astimezone().isoformat(" ", "seconds")
            stamps = self._stamps = {result.name: self._stamps.get(result.name, now) for result in batch.results}
            results = [replace(result, reused=result.reused or stamps[result.name]) for result in batch.results]
            with contextlib.suppress(WrongCall):  # on a full disk the run goes on, and cannot be resumed
                result_file.save(self._results, [replace(batch, results=results)])

    def discard(self) -> None:
        if self._is_ours:
            self._results.unlink(missing_ok=True)
            self._inputs.unlink(missing_ok=True)
