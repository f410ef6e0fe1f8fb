"""Compare what the ranks computed with a reference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from repros.judging.evidence import Evidence
from repros.judging.tolerances import FLOOR


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _relative_error(seen: Tensor, right: Tensor, floor: float = 0.0) -> float:
    if seen.shape != right.shape:
        return math.inf
    if seen.dtype == right.dtype and torch.equal(seen, right):
        return 0.0
    return _norm(seen.double() - right.double()) / (max(_norm(right.double()), floor) or 1e-300)


def defects(ranks: Sequence[Evidence]) -> Iterator[str]:
    """What makes a step worthless whatever the reference says."""
    first = ranks[0].gradients
    present = {name: gradient for name, gradient in first.items() if gradient is not None}
    if not any(gradient.any() for gradient in present.values()):
        yield "every gradient is zero or missing, which proves nothing"
    for name, gradient in present.items():
        if not gradient.isfinite().all():
            yield f"the gradient of {name} is not finite"
    for rank, evidence in enumerate(ranks):
        for name, ours in first.items() if rank else ():
            theirs = evidence.gradients.get(name)
            if ours is not theirs and (ours is None or theirs is None or not ours.equal(theirs)):
                yield f"ranks 0 and {rank} disagree on the gradient of {name}"
        for model in evidence.unmoved:
            yield f"the optimizer did not step {model} on rank {rank}"


def wrong_gradients(seen: Evidence, reference: Evidence, tolerance: float) -> Iterator[str]:
    if odd := seen.gradients.keys() ^ reference.gradients.keys():
        yield f"only one of the run and its reference trains {', '.join(sorted(odd))}"
        return
    floor = FLOOR * math.hypot(*(_norm(g) for g in reference.gradients.values() if g is not None))
    for name, right in reference.gradients.items():
        gradient = seen.gradients[name]
        if gradient is None or right is None:
            if gradient is not right:
                yield f"{name} has {'no' if gradient is None else 'a'} gradient, unlike the reference"
        elif not (error := _relative_error(gradient, right, floor)) <= tolerance:  # NaN is wrong too
            yield f"the gradient of {name} is {error:.2%} off"


def wrong_notes(ranks: Sequence[Evidence], reference: Evidence, tolerance: float) -> Iterator[str]:
    for (name, shard), right in reference.notes.items():
        if (name, shard) not in ranks[shard].notes:
            yield f"{name} was never noted"
            continue
        seen = ranks[shard].notes[name, shard]
        if isinstance(seen, Tensor) and isinstance(right, Tensor):
            if not (error := _relative_error(seen, right)) <= tolerance:
                yield f"{name} is {error:.2%} off"
        elif isinstance(seen, Tensor) or isinstance(right, Tensor) or seen != right:
            yield f"{name} is {seen!r}, not {right!r}"


def differences(ranks: Sequence[Evidence], reference: Evidence, tolerance: float) -> list[str]:
    return [*wrong_gradients(ranks[0], reference, tolerance), *wrong_notes(ranks, reference, tolerance)]
