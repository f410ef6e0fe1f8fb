"""Which steps are watched closely, so that every operator passes through Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from repros.explainer.settings import FIRST_STEPS
from repros.watch import keys
from repros.watch.blocks import Block

# Unless the user has asked for the step:
_MOST_UNSAVED = 10_000  # operators in a row that save nothing. This is set-up, loading or inference
_MOST = 100_000  # operators in a step
_ALLOWANCE, _ONE_IN = 60, 100  # steps that symptoms may ask for: these, and a share of the rest


class Closely:
    def __init__(self, blocks: Sequence[Block], is_otherwise_needed: Callable[[], bool]) -> None:
        """`is_otherwise_needed` says whether this thread has its own reason to keep the key on."""
        self._blocks, self._is_otherwise_needed = blocks, is_otherwise_needed
        self.reset()

    def reset(self) -> None:
        self.is_needed = False  # by any detector
        self.is_on = self.is_due = self._is_asked = self._has_compiled = False
        self._owed = self._spent = self._steps = self._operators = self._unsaved = 0

    def again(self, steps: int = 1) -> None:
        """Watch the next steps closely: a symptom was seen."""
        self._owed = max(self._owed, steps)

    def step_ended(self) -> None:
        self._steps += 1
        self._operators = 0
        is_owed = self._owed > 0 and self._can_afford()
        self._owed, self._spent = max(self._owed - 1, 0), self._spent + is_owed
        self.decide(is_owed)

    def start_anew(self) -> None:
        """A new optimizer may mean a new training run."""
        if self._can_afford() and not self._has_compiled:
            self.again(FIRST_STEPS - 1)
            self.decide(is_owed=True)

    def _can_afford(self) -> bool:
        return self._spent < _ALLOWANCE + self._steps // _ONE_IN

    def decide(self, is_owed: bool = False) -> None:
        self._is_asked = any(block.steps.ended in block.settings.closely for block in self._blocks)
        is_early = not self._has_compiled and any(block.steps.ended < FIRST_STEPS for block in self._blocks)
        self.is_due = self.is_needed and (self._is_asked or is_early or is_owed)
        self.is_on, self._unsaved = self.is_due, 0
        self.set_key()

    def set_key(self) -> None:
        keys.switch(keys.OPERATIONS, self.is_on or self._is_otherwise_needed())

    def count(self) -> None:
        self._operators += 1
        self._unsaved += 1
        if not self._is_asked and (self._unsaved > _MOST_UNSAVED or self._operators > _MOST):
            self.is_on = False

    def wake(self) -> None:
        """This thread is training."""
        if self._is_asked or self._operators <= _MOST:
            self.is_on, self._unsaved = True, 0
            keys.switch(keys.OPERATIONS, True)

    def rest(self) -> None:
        self.is_on = False

    def compiling(self) -> None:
        """Compiled code is guarded by the dispatch keys, so it would be compiled again when ours goes off."""
        self._has_compiled, self._owed = True, 0
        if not self._is_asked:
            self.is_on = self.is_due = False
