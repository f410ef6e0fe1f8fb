"""The spans of time in which a job is watched, and their steps. This needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod

FIRST_STEPS = 3  # watched closely, however large they are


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

    def _end(self) -> bool:
        was_open, self._is_open = self._is_open, False
        self.ended += was_open
        return was_open


class Block(ABC):
    """One `with` block, or a command's watch of a `whole_process`. `closely` has further steps to watch closely."""

    def __init__(self, closely: range, whole_process: bool) -> None:
        self.closely, self.whole_process, self.steps = closely, whole_process, Steps()
        self.close_operators = 0  # in its closely watched steps that have ended

    @abstractmethod
    def steps_changed(self) -> None: ...

    @abstractmethod
    def closed(self, has_failed: bool) -> None: ...

    @abstractmethod
    def note(self, text: str) -> None:
        """Something that the job did could not be watched."""

    @abstractmethod
    def broke(self, text: str, subscriber: str | None = None) -> None:
        """An error of ours has switched off that subscriber, or all of them."""
