"""Until GradScaler unscales them, gradients carry the loss scale. Clipping them at that point brings the
scaled norm down to the limit, and unscaling then divides by the scale once more.

Nothing is raised. Every step is too small by the loss scale, which is 256 here and 65536 by default, so the
loss is flat.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import BF16, FP16, FULL, Case, Fails, SmallStep, control, failure, fix
from repros.harness.run import Run

LIMIT = 0.25  # low enough to bind on the true gradient too
MICRO_BATCHES = 2


class Regressor(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint, self.layer = run.checkpoint, nn.Linear(6, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self.layer, x)


def accumulate(run: Run, model: nn.Module) -> None:
    for x in run.micro_batches(model, MICRO_BATCHES, 16, 6):
        with run.autocast():
            loss = F.mse_loss(model(x).to(x.dtype), x[:, :1] - x[:, 1:2])
        run.backward(loss / MICRO_BATCHES)


def train(run: Run, unscale: bool = False, limit: float = LIMIT) -> None:
    model = run.prepare(Regressor(run))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in run.steps(3):
        accumulate(run, model)
        if unscale:
            run.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), limit)  # FAULT: they are still scaled
        if run.setup.scaler:
            run.scaler.step(optimizer)
            run.scaler.update()
        else:
            optimizer.step()


def reference(run: Run, limit: float | None = LIMIT) -> None:
    model = run.prepare(Regressor(run))
    for _ in run.steps(3):
        accumulate(run, model)
        run.step(clip=limit)


CASE = Case(
    "clip-before-unscale",
    "Gradients are clipped while GradScaler's scale is still on them",
    report="https://github.com/Lightning-AI/pytorch-lightning/issues/9330",
    reference=reference,
    well_conditioned=True,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "clip_grad_norm_ comes between backward and scaler.step.",
            train,
            [FP16, FULL],
            [Fails(SmallStep(1 / 256), step=0, finding="scaled-gradients")],
        ),
        fix(
            "unscale-first",
            "Call scaler.unscale_(optimizer) before clipping, once the last micro-batch is in.",
            partial(train, unscale=True),
            [FP16, FULL],
        ),
        control("no-scaler", "bfloat16 needs no scale, so the same order is right.", train, [BF16]),
    ],
)
