"""`ctx.saved_tensors` looks like a field, but each read unpacks every saved tensor again. A non-reentrant
checkpoint hands out each recomputed tensor once and then drops it, to free memory early, so a custom
Function that reads `ctx.saved_tensors` twice fails there, and nowhere else.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from repros.harness import FULL, FULL_REENTRANT, NON_REENTRANT, PLAIN, Case, Fails, Raises, control, failure, fix
from repros.harness.run import Run


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(value, gate)
        return value * gate

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        value = ctx.saved_tensors[0]
        gate = ctx.saved_tensors[1]  # FAULT: unpacks both again
        return grad * gate, grad * value


class ReadsOnce(ReadsTwice):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        value, gate = ctx.saved_tensors
        return grad * gate, grad * value


class Gated(nn.Module):
    def __init__(self, run: Run, function: type[ReadsTwice] | None) -> None:
        super().__init__()
        self.checkpoint, self.multiply = run.checkpoint, function.apply if function else torch.mul
        self.stem, self.value, self.gate = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(lambda x: self.multiply(self.value(x), self.gate(x)), self.stem(x))


def train(run: Run, function: type[ReadsTwice] | None = ReadsTwice) -> None:
    model = run.prepare(Gated(run, function))
    for batch in run.batches(3, 4):
        with run.autocast():
            loss = model(batch).float().square().mean()
        run.backward(loss)
    run.step()


UNPACKED = Raises("RuntimeError", "Unpack is being triggered for a tensor that was already unpacked once")
RETRIEVED = Raises("RuntimeError", "Attempt to retrieve a tensor saved by autograd multiple times")

CASE = Case(
    "saved-tensors-twice",
    "ctx.saved_tensors is read twice under a non-reentrant checkpoint",
    report="https://github.com/state-spaces/mamba/pull/1021",
    reference=partial(train, function=None),
    well_conditioned=True,
    compare_buffers=True,
    clues=["saved_tensors"],
    tell="a custom Function reads ctx.saved_tensors twice, inside a non-reentrant checkpoint",
    variants=[
        failure(
            "reported",
            "A custom backward indexes ctx.saved_tensors twice.",
            train,
            [NON_REENTRANT, FULL],
            [Fails(UNPACKED, since="2.1"), Fails(RETRIEVED, since="1.12", before="1.13")],
        ),
        fix(
            "read-once",
            "Read ctx.saved_tensors once, into local names. Training is unchanged.",
            partial(train, function=ReadsOnce),
            [NON_REENTRANT, FULL],
        ),
        control("no-checkpoint", "Without a checkpoint a second read is allowed.", train, [PLAIN]),
        control("reentrant", "A reentrant checkpoint saves in the ordinary way.", train, [FULL_REENTRANT]),
    ],
)
