"""A learning rate is made a tensor so that a compiled or captured step can follow a schedule. From torch 2.4,
schedulers write to that tensor in place. Up to 2.9, `SequentialLR` also makes it the very tensor that holds the
initial rate, so the warm-up overwrites the peak that the next scheduler starts from.

Nothing is raised. A cosine decay starts from the warm-up's last rate, and never reaches the peak. `LambdaLR` reads
the initial rate in every step, so its factors multiply.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR

from repros.harness import FULL, PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run

WARM_UP, DECAY = 3, 4  # in steps
PEAK, START = 0.1, 0.25


class Regressor(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint, self.layer = run.checkpoint, nn.Linear(6, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self.layer, x)


def cosine(step: int) -> float:
    return (1 + math.cos(math.pi * step / DECAY)) / 2


def take_step(run: Run, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for x in run.batches(16, 6):
        with run.autocast():
            loss = F.mse_loss(model(x).float(), x[:, :1].sin())
        run.backward(loss)
    run.step(optimizer)


def train(run: Run, tensor: bool = True, with_lambda: bool = False, float_peak: bool = False) -> None:
    model = run.prepare(Regressor(run))
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(PEAK) if tensor else PEAK)
    warm_up = LinearLR(optimizer, START, total_iters=WARM_UP)
    decay = LambdaLR(optimizer, cosine) if with_lambda else CosineAnnealingLR(optimizer, DECAY)
    if float_peak:
        decay.base_lrs = [PEAK]
    scheduler = SequentialLR(optimizer, [warm_up, decay], [WARM_UP])  # FAULT: lr and initial_lr become one tensor
    for _ in run.steps(WARM_UP + DECAY):
        take_step(run, model, optimizer)
        scheduler.step()


def reference(run: Run, peak_lost: bool = False, multiplies: bool = False) -> None:
    """It sets its rates by hand."""
    model = run.prepare(Regressor(run))
    rates = [PEAK * (START + (1 - START) * step / WARM_UP) for step in range(WARM_UP)]
    peak = rates[-1] if peak_lost else PEAK
    for step in range(DECAY):
        rates.append((rates[-1] if multiplies else peak) * cosine(step))
    for step in run.steps(len(rates)):
        take_step(run, model, torch.optim.SGD(model.parameters(), lr=rates[step]))


CASE = Case(
    "tensor-rate-aliased",
    "SequentialLR loses the peak of a learning rate that is a tensor",
    report="https://github.com/pytorch/pytorch/issues/162359",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "A linear warm-up is followed by CosineAnnealingLR.",
            train,
            [PLAIN, FULL],
            [Fails(WrongValues(partial(reference, peak_lost=True)), since="2.4", before="2.10", step=WARM_UP)],
        ),
        failure(
            "lambda",
            "With the same decay as a LambdaLR, each factor applies to the rate of the step before.",
            partial(train, with_lambda=True),
            [PLAIN],
            [Fails(WrongValues(partial(reference, multiplies=True)), since="2.4", before="2.10", step=WARM_UP)],
        ),
        fix(
            "float-peak",
            "Set the later scheduler's base_lrs to floats. The optimizer's rate stays a tensor.",
            partial(train, float_peak=True),
            [PLAIN, FULL],
        ),
        control("float-rate", "A float cannot be written in place.", partial(train, tensor=False), [PLAIN]),
    ],
)
