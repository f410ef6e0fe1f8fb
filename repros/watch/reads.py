"""Numbers that subscribers want from the device. They are read together, because each read stalls a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from repros.watch import values
from repros.watch.interruptions import is_the_jobs
from repros.watch.memory import unobserved

OnRead = Callable[[list[float]], object]


class DeviceReads:
    def __init__(self, note: Callable[[str], None], can_use_tensors: Callable[[], bool]) -> None:
        self._note, self._can_use_tensors = note, can_use_tensors
        self.pending: list[tuple[Sequence[Tensor], OnRead]] = []

    def flush(self) -> None:
        if not self.pending or not self._can_use_tensors():
            return
        pending, self.pending = self.pending, []
        try:
            with unobserved():
                numbers = iter(values.read([tensor for tensors, _ in pending for tensor in tensors]))
        except RuntimeError as error:  # the device has failed, and the job will hear of that itself
            if is_the_jobs(error):
                raise
            self._note(f"Some values were not checked: {str(error).splitlines()[0]}")
            return
        for tensors, then in pending:
            then(list(itertools.chain.from_iterable(itertools.islice(numbers, len(tensors)))))
