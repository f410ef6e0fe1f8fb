"""Two numbers for each parameter, from a sample of it, by which replicas are compared."""

from __future__ import annotations

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from repros.explainer.runtime import values
from repros.explainer.runtime.memory import unobserved

_TOLERANCE = 2e-6  # of the sample's size: ranks on different hardware round differently


def of(parameters: Sequence[Tensor]) -> list[Tensor]:
    """The sum of each one's sample, and then the sum of its magnitudes."""
    with unobserved():
        samples = [values.spread(each).to(parameters[0].device) for each in parameters]
        table = torch.nn.utils.rnn.pad_sequence([each.float() for each in samples], batch_first=True)
        return [table.sum(1), table.abs().sum(1)]


def differing(ours: str, theirs: str) -> list[int]:
    """The positions of those that differ, given each rank's numbers as JSON."""
    if ours == theirs:
        return []
    one, other = json.loads(ours), json.loads(theirs)
    if len(one) != len(other):  # the ranks have different layers on purpose
        return []
    count = len(one) // 2
    gaps = [max(abs(one[at] - other[at]), abs(one[at + count] - other[at + count])) for at in range(count)]
    return [at for at, gap in enumerate(gaps) if gap > _TOLERANCE * one[at + count]]
