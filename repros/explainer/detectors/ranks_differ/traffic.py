"""How much the job has sent between ranks, by which an average is told from a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from repros.watch.api import PLAIN, events

_GATHERS = "all_gather", "gather"  # their results go to new tensors
_MOST_SIZES = 10_000


class Totals(NamedTuple):
    """Elements so far, in collectives outside backward, where DDP issues its own."""

    sent: int = 0  # so that they can be averaged: not by a broadcast
    reduced: int = 0  # those of them that were not merely gathered
    copied: int = 0  # by a broadcast


class Traffic:
    def __init__(self) -> None:
        self.totals = Totals()
        self._sizes: list[int] = []  # of this step's all-reduces

    def add(self, collective: events.Collective, in_backward: bool) -> None:
        name, size = collective.name, sum(each.numel() for each in collective.tensors)
        if name == "all_reduce" and len(self._sizes) < _MOST_SIZES:
            self._sizes += [each.numel() for each in collective.tensors]
        if in_backward or name.endswith("barrier"):
            return
        sent, reduced, copied = self.totals
        if name == "broadcast":
            self.totals = Totals(sent, reduced, copied + size)
        else:
            self.totals = Totals(sent + size, reduced + (0 if name in _GATHERS else size), copied)

    def step_ended(self) -> None:
        self._sizes = []

    def has_averaged(self, parameters: Sequence[Tensor]) -> bool:
        """Whether this step's all-reduces had the sizes of these parameters: one by one, or joined in buckets."""
        sizes = [each.numel() for each in parameters if type(each) in PLAIN]
        in_buckets = sum(each for each in self._sizes if each > 1)
        return bool(sizes) and (set(sizes) <= set(self._sizes) or sum(sizes) in (*self._sizes, in_buckets))
