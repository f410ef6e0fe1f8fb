"""Run the detectors under a watch, for as long as a block is open. This needs no torch until then."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from repros.explainer import detectors
from repros.explainer.explanation import Explanation
from repros.explainer.findings import Record
from repros.explainer.settings import Settings
from repros.watch import start
from repros.watch.blocks import Block

_tables = itertools.count(1)


def runs_a_test() -> bool:
    """Whether pytest does, in this Python. A job that a test has started only inherits the variable."""
    return "PYTEST_CURRENT_TEST" in os.environ and "_pytest.runner" in sys.modules


class ExplainedBlock(Block):
    def __init__(
        self,
        explanation: Explanation,
        settings: Settings,
        whole_process: bool = False,
        on_step: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(settings.closely, whole_process)
        self.explanation, self.settings, self._on_step = explanation, settings, on_step
        self.reported: set[tuple[object, ...]] = set()
        self._raised_in = 0
        explanation.checked, explanation.left_out = list(settings.kinds), detectors.all_but(settings.kinds)
        self.on_table: Callable[[Record], object] = explanation.add_to_table
        self.others: Mapping[str, Callable[[Any], object]] = {}  # subscribers that are no detectors
        self.on_close: list[Callable[[], object]] = []
        # Open blocks share their detectors, but each has a table of its own.
        self._table = f"Table {next(_tables)}" if settings.table else None
        explanation.has_table = settings.table

    def watched(self) -> contextlib.AbstractContextManager[bool]:
        subscribers = {kind: partial(detectors.subscribe, kind) for kind in self.settings.kinds}
        table = {self._table: self._keep_table} if self._table else {}
        return start.watching(self, {**subscribers, **table, **self.others})

    def _keep_table(self, watch: object) -> None:
        importlib.import_module("repros.explainer.table.recorder").Recorder(self, watch)

    def steps_changed(self) -> None:
        self._on_step()  # first, as it may end the job ahead of this step
        self.explanation.steps = self.steps.begun
        has_trained_on = self.explanation.unsettled and self.steps.ended > self._raised_in + 1
        if has_trained_on and not runs_a_test():  # pytest always goes on
            self.explanation.settle(has_failed=False)

    def tell(self, record: Record, is_warning: bool) -> None:
        """A command's job may yet catch what PyTorch has raised. A block's owner can see that for itself."""
        if self.whole_process and not (is_warning or record["silent"] or record["may_hang"]):
            self._raised_in = self.steps.ended
            self.explanation.hold(record)
        else:
            self.explanation.add(record, is_warning)

    def closed(self, has_failed: bool) -> None:
        """If it has not failed, the command decides: it alone sees every exit code."""
        while self.on_close:
            self.on_close.pop()()
        if has_failed:
            self.explanation.settle(has_failed=True)

    def note(self, text: str) -> None:
        self.explanation.note(text)

    def broke(self, text: str, subscriber: str | None = None) -> None:
        if subscriber in (None, self._table, *self.settings.kinds, *self.others):
            self.explanation.broke(text)
