"""Ordinary ways to hand the run around that `export` cannot follow, beside names that its copy of `Run` has too."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn as nn
import torch.utils.checkpoint as checkpoint

from repros.harness import FP16, NON_REENTRANT, PLAIN, TWO_RANKS, Case, Fails, Raises, WrongValues, control, failure
from repros.harness.run import Run

LOSS_SCALE = history = 2


def grad_scaler(loss):
    return loss * LOSS_SCALE / history


class Net(nn.Module):
    def __init__(self, harness=None):
        super().__init__()
        self.harness, self.stem, self.head = harness, nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        if self.harness:
            return self.harness.checkpoint(self.head, self.stem(x))
        return checkpoint.checkpoint(self.head, self.stem(x), use_reentrant=False)


def fit(h, model, rate=0.1):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in h.steps(2):
        for batch in h.batches(5, 4):
            with h.autocast():
                loss = model(batch).float().square().mean()
            h.backward(grad_scaler(loss))
            h.note(rows=len(batch))
        h.step(optimizer)


def run(r):
    fit(r, r.prepare(Net()))


def in_a_dict(run, rate=0.1):
    context = {"run": run}
    fit(context["run"], run.prepare(Net(run)), rate)


@dataclass
class Trainer:
    run: Run

    def fit(self, rate):
        fit(self.run, self.run.prepare(Net(self.run)), rate)


def in_a_dataclass(rate, run):
    Trainer(run=run).fit(rate)


def raising(run):
    run.backward(next([run][0].batches(2)).sum())


SLOW = partial(in_a_dict, rate=0.099)

CASE = Case(
    "hidden",
    "",
    report="",
    reference=run,
    variants=[
        failure("reported", "", SLOW, [PLAIN], [Fails(WrongValues(SLOW))]),
        failure("loud", "", raising, [PLAIN], [Fails(Raises(RuntimeError, "does not require grad"))]),
        control("dict", "", in_a_dict, [NON_REENTRANT, TWO_RANKS]),
        control("dataclass", "", partial(in_a_dataclass, 0.1), [FP16]),
    ],
)
