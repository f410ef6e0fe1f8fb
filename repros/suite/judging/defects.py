"""Faults that need no reference to be seen: NaN, a training that does nothing, and replicas that differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from repros.suite.judging.measures import is_finite, same
from repros.suite.judging.records import Step


def non_finite(step: Step) -> Iterator[str]:
    for name, gradient in step.gradients.items():
        if gradient is not None and not is_finite(gradient):
            yield f"the gradient of {name} is not finite"
    for name, update in step.updates.items():
        if not update.is_finite:
            yield f"the update of {name} is not finite"
    for name, state in step.states.items():
        for key, value in state.items():
            if not is_finite(value):
                yield f"the optimizer's {key} for {name} is not finite"
    for name in step.non_finite_buffers:
        yield f"the buffer {name} is not finite"


def idle(steps: Sequence[Step]) -> Iterator[str]:
    """Over the whole training, since a correct one may skip a step, or train its models in turn."""
    if not any(gradient is not None and gradient.any() for step in steps for gradient in step.gradients.values()):
        yield "every gradient is zero or missing, which proves nothing (a step should zero them first, not last)"
    for model in steps[-1].unmoved:
        if all(model in step.unmoved for step in steps):
            yield f"the optimizer did not step {model}"


def _replicated(step: Step) -> dict[str, Tensor]:
    """What every replica must share, keyed by the words for the message."""
    gradients = {f"the gradient of {name}": each for name, each in step.gradients.items() if each is not None}
    return gradients | {f"the new value of {name}": update.after for name, update in step.updates.items()}


def disagreements(ranks: Sequence[Step]) -> Iterator[str]:
    """DDP's replicas get the same bits, so any difference at all is one that grows."""
    first, *others = map(_replicated, ranks)
    for rank, theirs in enumerate(others, start=1):
        for what in first | theirs:
            if what not in first or what not in theirs or not same(first[what], theirs[what]):
                yield f"ranks 0 and {rank} disagree on {what}"
