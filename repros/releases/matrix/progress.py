"""One release's results so far, kept so that an interrupted matrix can be resumed."""

from __future__ import annotations

import contextlib
import fcntl
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

from repros.base import files
from repros.base.errors import WrongCall
from repros.releases.matrix.inputs import Inputs
from repros.suite.report import result_file
from repros.suite.results import Batch


class Progress:
    """It belongs to one command until that ends. Another that asks for it meanwhile reads and writes nothing."""

    def __init__(self, stem: Path, stack: contextlib.ExitStack) -> None:
        self._results, self._inputs = stem.with_suffix(".json"), stem.with_suffix(".inputs")
        self._stamps: dict[str, str] = {}  # when each result came
        self._is_ours = False
        with contextlib.suppress(OSError):  # held by a live run; or there is no room, and nothing to resume from
            fcntl.flock(stack.enter_context(stem.with_suffix(".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._is_ours = True

    def _saved(self) -> tuple[Batch, Inputs] | None:
        try:
            inputs = json.loads(files.read_bytes(self._inputs, result_file.SIZE_LIMIT))
            return result_file.load(self._results)[0], Inputs(**inputs)
        except (WrongCall, ValueError, TypeError):
            return None

    def begin(self, inputs: Inputs, resume: bool, on_change: Callable[[str], None]) -> Batch | None:
        """The saved results, if they may be reused. `on_change` is told what changed if that is why they may not."""
        if not self._is_ours:
            return None
        if resume and (saved := self._saved()):
            batch, earlier = saved
            if (change := inputs.change_since(earlier)) is None:
                return replace(batch, results=[result for result in batch.results if not result.unanswered])
            on_change(change)
        self.discard()
        with contextlib.suppress(WrongCall):
            files.write_text(self._inputs, json.dumps(asdict(inputs)))
        return None

    def save(self, batch: Batch) -> None:
        if self._is_ours:
            now = datetime.now().astimezone().isoformat(" ", "seconds")
            stamps = self._stamps = {result.name: self._stamps.get(result.name, now) for result in batch.results}
            results = [replace(result, reused=result.reused or stamps[result.name]) for result in batch.results]
            with contextlib.suppress(WrongCall):  # a full disk costs the resumption, and not the run
                result_file.save(self._results, [replace(batch, results=results)])

    def discard(self) -> None:
        if self._is_ours:
            self._results.unlink(missing_ok=True)
            self._inputs.unlink(missing_ok=True)
