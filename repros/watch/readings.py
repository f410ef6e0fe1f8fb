"""Numbers that detectors want from the device. They are read together, because each read stalls a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from repros.watch import values
from repros.watch.memory import unobserved

Then = Callable[[list[float]], None]


class Readings:
    def __init__(self, note: Callable[[str], None], is_capturing: Callable[[], bool]) -> None:
        self._note, self._is_capturing = note, is_capturing
        self._asked: list[tuple[Sequence[Tensor], Then]] = []

    def __bool__(self) -> bool:
        return bool(self._asked)

    def ask(self, tensors: Sequence[Tensor], then: Then) -> None:
        """At the step's end, `then` gets all their elements in one list, as float32. Askers keep their order."""
        self._asked.append((tensors, then))

    def settle(self) -> None:
        if not self._asked or self._is_capturing():
            return
        asked, self._asked = self._asked, []
        try:
            with unobserved():
                numbers = iter(values.read([tensor for tensors, _ in asked for tensor in tensors]))
        except RuntimeError as error:  # the device has failed, and the job will hear of that itself
            self._note(f"Some values were not checked: {str(error).splitlines()[0]}")
            return
        for tensors, then in asked:
            then(list(itertools.chain.from_iterable(itertools.islice(numbers, len(tensors)))))

    def clear(self) -> None:
        self._asked.clear()
