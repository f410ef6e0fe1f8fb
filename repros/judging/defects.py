"""What makes a step worthless whatever the reference says."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from repros.judging.evidence import Evidence


def _tensors(evidence: Evidence) -> dict[str, Tensor]:
    """Those that every replica must share, by how a message names them."""
    gradients = {f"the gradient of {name}": each for name, each in evidence.gradients.items() if each is not None}
    return gradients | {f"the update of {name}": update.change for name, update in evidence.updates.items()}


def _states(evidence: Evidence) -> Mapping[str, Tensor]:
    states = evidence.states.items()
    return {f"the optimizer's {key} for {name}": value for name, state in states for key, value in state.items()}


def non_finite(evidence: Evidence) -> Iterator[str]:
    for what, tensor in {**_tensors(evidence), **_states(evidence)}.items():
        # A finite sum settles it at a fraction of the cost.
        if not math.isfinite(abs(tensor.sum().item())) and not tensor.isfinite().all():
            yield f"{what} is not finite"
    for name in evidence.non_finite_buffers:
        yield f"the buffer {name} is not finite"


def idle(evidence: Evidence) -> Iterator[str]:
    if not any(gradient is not None and gradient.any() for gradient in evidence.gradients.values()):
        yield "every gradient is zero or missing, which proves nothing"
    for model in evidence.unmoved:
        yield f"the optimizer did not step {model}"


def disagreements(ranks: Sequence[Evidence]) -> Iterator[str]:
    """DDP's replicas get the same bits, so any difference at all is one that grows."""
    first, *others = map(_tensors, ranks)
    for rank, theirs in enumerate(others, start=1):
        for what in first | theirs:
            if what not in first or what not in theirs or not first[what].equal(theirs[what]):
                yield f"ranks 0 and {rank} disagree on {what}"
