"""Which steps are watched closely, so that every operator passes through Python."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from repros.watch.blocks import FIRST_STEPS, Block

BUDGET = 45_000  # operators. Steps are watched closely until they have run so many: a count repeats, and time does not
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 18, 1 << 25  # looking at so many costs as much as one operator more
# Unless the user has asked for the step:
_MOST_UNSAVED = 10_000  # operators in a row that save nothing. This is set-up, loading or inference
_MOST = 100_000  # operators in a step
_ALLOWANCE, _ONE_IN = 60, 100  # steps that symptoms may ask for: these, and a share of the rest
# When a step grows longer than any so far: so many steps, and so many operators in all, plus a share of all saves.
_AFTER_A_LONG_STEP, FOR_LONG_STEPS = 10, 10_000


class CloseWatch:
    """It decides, and `Dispatch.set_keys` follows it."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self.reset()

    def reset(self) -> None:
        self.is_needed = False  # by any subscriber
        self.is_due = False  # in this step
        self.is_on = False  # it is due, and has not paused
        self._is_asked = self.has_compiled = False
        self._owed = self._spent = self._steps = self._operators = self._unsaved = 0
        self._for_size = self._saves = self._too_many_saves = 0
        self._all_saves = self._long_until = self._spent_on_long = 0

    def request(self, steps: int = 1) -> None:
        """Watch the next steps closely: a symptom was seen."""
        self._owed = max(self._owed, steps)

    def step_ended(self) -> None:
        for block in self._blocks:
            block.close_operators += self._operators + self._for_size
        self._too_many_saves = max(self._too_many_saves, self._saves * 3 // 2 + 1)
        self._steps, self._all_saves = self._steps + 1, self._all_saves + self._saves
        self._operators = self._for_size = self._saves = 0
        is_owed = self._owed > 0 and self._can_afford()
        self._owed, self._spent = max(self._owed - 1, 0), self._spent + (is_owed and not self._is_early())
        self.decide(is_owed)

    def start_anew(self, steps: int = FIRST_STEPS) -> None:
        """From this step on, as when a new optimizer may mean a new training run."""
        if self._can_afford():
            self.request(steps - 1)
            self.decide(is_owed=True)

    def _can_afford(self) -> bool:
        return self._spent < _ALLOWANCE + self._steps // _ONE_IN

    def _is_early(self) -> bool:
        return any(block.steps.ended < FIRST_STEPS or block.close_operators < BUDGET for block in self._blocks)

    def decide(self, is_owed: bool = False) -> None:
        self._is_asked = any(block.steps.ended in block.closely for block in self._blocks)
        self.is_due = self.is_needed and (self._is_asked or ((is_owed or self._is_early()) and not self.has_compiled))
        self.is_on, self._unsaved = self.is_due, 0

    def count_operator(self, tensors: Sequence[Tensor]) -> None:
        for each in tensors:
            self._for_size += each.numel() // (_CPU_ELEMENTS if each.is_cpu else _DEVICE_ELEMENTS)
        self._operators += 1
        self._unsaved += 1
        if not self._is_asked and (self._unsaved > _MOST_UNSAVED or self._operators > _MOST):
            self.is_on = False
        if self._steps < self._long_until and not self._is_asked:
            self._spent_on_long += 1
            if not self._can_afford_a_long_step():
                self.is_on, self.is_due, self._owed, self._long_until = False, False, 0, 0

    def _can_afford_a_long_step(self) -> bool:
        return self._spent_on_long < FOR_LONG_STEPS + self._all_saves // _ONE_IN

    def count_save(self) -> bool:
        """This thread has saved a tensor, so it is training. Returns whether this step is watched closely."""
        self._saves += 1
        if self._saves == self._too_many_saves and not self.is_due and self._can_afford_a_long_step():
            self._long_until = self._steps + _AFTER_A_LONG_STEP  # the job may be leaving batches out
            self.start_anew(_AFTER_A_LONG_STEP)
        if self.is_due and (self._is_asked or self._operators <= _MOST):
            self.is_on, self._unsaved = True, 0
        return self.is_due

    def compiling(self) -> None:
        """Compiled code is guarded by the dispatch keys, so it would be compiled again whenever ours changed."""
        self.has_compiled = True
        if not self._is_asked:
            self.is_on = self.is_due = False
