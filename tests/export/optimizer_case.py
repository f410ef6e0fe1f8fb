"""Faults that leave every gradient right, and the weights right or nearly so."""

from functools import partial

import torch
from torch import nn

from repros.harness import BF16, PLAIN, Case, Fails, WrongValues, failure, fix


def adam(run, beta=0.999, rate=1e-3, parts=1, then=""):
    model = run.prepare(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.9, beta))
    for _ in run.steps(2 if then == "go on" else 1):
        for batch in run.batches(16, 8):
            for part in batch.chunk(parts):
                with run.autocast():
                    loss = (model(part).float() - 1).square().mean()
                run.backward(loss / parts)
        optimizer.step()
        if then == "forget":
            optimizer.state.clear()


def sgd(run, momentum=0.0, rate=1e-3, by_hand=False):
    model = run.prepare(nn.Linear(4, 2))
    for batch in run.batches(5, 4):
        with run.autocast():
            run.backward(model(batch).float().square().mean())
    if by_hand:
        for parameter in model.parameters():
            parameter.data -= rate * parameter.grad
    else:
        run.step(torch.optim.SGD(model.parameters(), lr=rate, momentum=momentum))


BETA, FORGETS, FAST = partial(adam, beta=0.99), partial(adam, then="forget"), partial(adam, rate=1.2e-3)
MOMENTUM, SLOW, TWO_STEPS = partial(sgd, momentum=0.9), partial(sgd, rate=8e-4), partial(adam, then="go on")

CASE = Case(
    "optimizer",
    "",
    report="",
    reference=adam,
    variants=[
        failure("reported", "", BETA, [PLAIN], [Fails(WrongValues(BETA))]),
        failure("forgets", "", FORGETS, [PLAIN], [Fails(WrongValues(FORGETS))]),
        failure("fast", "", FAST, [BF16], [Fails(WrongValues(FAST))]),
        failure("momentum", "", MOMENTUM, [PLAIN], [Fails(WrongValues(MOMENTUM))], sgd),
        failure("slow", "", SLOW, [BF16], [Fails(WrongValues(SLOW))], sgd),
        fix("in-parts", "", partial(TWO_STEPS, parts=2), [PLAIN, BF16], reference=TWO_STEPS),
        fix("by-hand", "", partial(sgd, by_hand=True), [PLAIN], reference=MOMENTUM),
    ],
)
