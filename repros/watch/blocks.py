"""Who gets a finding, and in which of their steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

import torch

from repros.explainer.explanation import Explanation
from repros.explainer.findings import Finding
from repros.explainer.settings import Settings
from repros.watch.sites import Site


class Steps:
    """A step ends when an optimizer steps after a backward. With no optimizer in view, it ends with the backward."""

    def __init__(self) -> None:
        self.ended, self.has_optimizer, self._is_open = 0, False, False

    @property
    def begun(self) -> int:
        return self.ended + self._is_open

    def backward_began(self) -> None:
        self._is_open = True

    def backward_ended(self) -> bool:
        """Whether the step has too."""
        return not self.has_optimizer and self._end()

    def optimizer_stepped(self) -> bool:
        if not self.has_optimizer:  # it was built out of view, and the backward passes so far were all for this step
            self.has_optimizer, self.ended = True, min(self.ended, 1)
        return self._end()

    def lose_optimizer(self) -> None:
        """Its steps can no longer be seen."""
        self.has_optimizer = False

    def _end(self) -> bool:
        was_open, self._is_open = self._is_open, False
        self.ended += was_open
        return was_open


class Block:
    """One `with explain()`, or the command's watch of a `whole_process`."""

    def __init__(
        self, explanation: Explanation, settings: Settings, whole_process: bool, on_step: Callable[[], object]
    ) -> None:
        self.explanation, self.settings = explanation, settings
        self.whole_process, self._on_step = whole_process, on_step
        self.steps = Steps()
        self.told: set[tuple[object, ...]] = set()

    def publish_steps(self) -> None:
        if self.explanation.steps != self.steps.begun:
            self.explanation.steps = self.steps.begun
            self._on_step()


class Audience:
    """The blocks that something happened in. It remembers their steps, for a finding that is settled later."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._steps = {block: block.steps.ended for block in blocks}
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if distributed else 0
        # pytest sets it to "name (phase)". Only a watch of the whole process can span several tests.
        spans_tests = any(block.whole_process for block in self._steps)
        self._test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] if spans_tests else ""

    @property
    def step(self) -> int:
        return max(self._steps.values(), default=0)

    @property
    def has_optimizer(self) -> bool:
        return any(block.steps.has_optimizer for block in self._steps)

    @property
    def closely(self) -> str:
        """The advice for a cause that was not seen."""
        return f"Run it again with `--closely {self.step}`, which watches every operator of that step."

    def has_blamed(self, *sites: Site | None, warnings: bool = False) -> bool:
        """Whether a finding has one of these lines already. One cause can show in several ways."""
        lines = {site[:2] for site in sites if site}
        told = [each for block in self._steps for each in block.explanation.findings]
        if warnings:
            told += [each for block in self._steps for each in block.explanation.warnings]
        return any((place["file"], place["line"]) in lines for each in told for place in each["places"])

    def is_new(self, *facts: object) -> bool:
        """Describing a finding is slow, so one that repeats every step is described once."""
        key = self._test, *(fact[:2] if isinstance(fact, Site) else fact for fact in facts)
        unaware = [block for block in self._steps if key not in block.told]
        for block in unaware:
            block.told.add(key)
        return bool(unaware)

    def report(self, finding: Finding) -> None:
        for block, step in self._steps.items():
            if finding.kind in block.explanation.checked:
                tests = {"tests": [self._test]} if self._test and block.whole_process else {}
                block.explanation.add(finding.record(step, self._rank) | tests, finding.is_warning)
