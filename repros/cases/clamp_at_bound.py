"""`clamp` has no derivative at its bounds, so autograd chooses one. Up to torch 2.13 it chose 1, and from 2.14 it
chooses 0, as `relu` and `hardtanh` do. A parameter that starts exactly on a bound, such as a gate that starts fully
open, now has a gradient of zero and never leaves it. Nothing is raised, and the rest of the model trains.

The change is deliberate: it applies PyTorch's documented rule, which is to take the smallest subgradient. See
https://github.com/pytorch/pytorch/pull/191142.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import FULL, PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run


def clamped(gate: Tensor) -> Tensor:
    return gate.clamp(0.0, 1.0)  # FAULT: the gate is exactly 1


def selected(gate: Tensor) -> Tensor:
    return torch.where(gate == gate.clamp(0.0, 1.0), gate, gate.clamp(0.0, 1.0))


def by_hand(gate: Tensor, slope: float) -> Tensor:
    """The gate itself, which is in range, with this derivative."""
    return gate.detach() + slope * (gate - gate.detach())


class Gated(nn.Module):
    def __init__(self, run: Run, limit: Callable[[Tensor], Tensor], start: float) -> None:
        super().__init__()
        self.checkpoint, self.limit = run.checkpoint, limit
        self.body, self.gate = nn.Linear(8, 8), nn.Parameter(torch.full((8,), start))

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(lambda hidden: hidden.tanh() * self.limit(self.gate), self.body(x))


def train(run: Run, limit: Callable[[Tensor], Tensor] = clamped, start: float = 1.0) -> None:
    model = run.prepare(Gated(run, limit, start))
    for x in run.batches(16, 8):
        with run.autocast():
            loss = F.mse_loss(model(x).to(x.dtype), 0.2 * x.sign())
        run.backward(loss)
    run.step()


def reference(run: Run, slope: float = 1.0, start: float = 1.0) -> None:
    train(run, partial(by_hand, slope=slope), start)


CASE = Case(
    "clamp-at-bound",
    "A parameter that starts on a bound of clamp never moves",
    report="https://github.com/pytorch/pytorch/issues/195931",
    reference=reference,
    well_conditioned=True,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "A gate starts at 1, and is clamped between 0 and 1.",
            train,
            [PLAIN, FULL],
            [Fails(WrongValues(partial(reference, slope=0.0)), since="2.14")],
        ),
        fix(
            "where",
            "Pass the values that are in range through torch.where. The derivative at a bound is 1 on every release.",
            partial(train, limit=selected),
            [PLAIN, FULL],
        ),
        control(
            "inside",
            "Between the bounds, every release has the same derivative.",
            partial(train, start=0.9),
            [PLAIN],
            reference=partial(reference, start=0.9),
        ),
    ],
)
