"""Run the detectors under a watch, for as long as a block is open. This needs no torch until then."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from repros.explainer import detectors
from repros.explainer.explanation import Explanation
from repros.explainer.settings import Settings
from repros.watch import start
from repros.watch.blocks import Block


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
        explanation.checked = list(settings.kinds)

    def watched(self) -> contextlib.AbstractContextManager[bool]:
        return start.watching(self, {kind: partial(detectors.subscribe, kind) for kind in self.settings.kinds})

    def steps_changed(self) -> None:
        self._on_step()  # first, as it may end the job ahead of this step
        self.explanation.steps = self.steps.begun

    def note(self, text: str) -> None:
        self.explanation.note(text)

    def broke(self, text: str, subscriber: str | None = None) -> None:
        if subscriber is None or subscriber in self.settings.kinds:
            self.explanation.broke(text)
