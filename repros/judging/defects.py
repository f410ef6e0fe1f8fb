"""What makes a step worthless whatever the reference says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from repros.judging.evidence import Evidence
from repros.judging.measures import is_finite, same


def non_finite(evidence: Evidence) -> Iterator[str]:
    for name, gradient in evidence.gradients.items():
        if gradient is not None and not is_finite(gradient):
            yield f"the gradient of {name} is not finite"
    for name, update in evidence.updates.items():
        if not update.is_finite:
            yield f"the update of {name} is not finite"
    for name, state in evidence.states.items():
        for key, value in state.items():
            if not is_finite(value):
                yield f"the optimizer's {key} for {name} is not finite"
    for name in evidence.non_finite_buffers:
        yield f"the buffer {name} is not finite"


def idle(evidence: Evidence) -> Iterator[str]:
    if not any(gradient is not None and gradient.any() for gradient in evidence.gradients.values()):
        yield "every gradient is zero or missing, which proves nothing"
    for model in evidence.unmoved:
        yield f"the optimizer did not step {model}"


def _replicated(evidence: Evidence) -> dict[str, Tensor]:
    """What every replica must share, by how a message names it."""
    gradients = {f"the gradient of {name}": each for name, each in evidence.gradients.items() if each is not None}
    return gradients | {f"the new value of {name}": update.after for name, update in evidence.updates.items()}


def disagreements(ranks: Sequence[Evidence]) -> Iterator[str]:
    """DDP's replicas get the same bits, so any difference at all is one that grows."""
    first, *others = map(_replicated, ranks)
    for rank, theirs in enumerate(others, start=1):
        for what in first | theirs:
            if what not in first or what not in theirs or not same(first[what], theirs[what]):
                yield f"ranks 0 and {rank} disagree on {what}"
