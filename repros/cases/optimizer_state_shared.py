"""An optimizer's `state_dict` holds its live tensors. Up to torch 2.0, `load_state_dict` copied them, and from 2.1 it
keeps any that already has the right dtype and device. Two optimizers then share their momentum, as when one member of
a population takes over from a better one. Nothing is raised, and each model steps on the other's gradients too.

The copy was dropped on purpose, to save memory. See https://github.com/pytorch/pytorch/pull/106082.
"""

import copy
import pickle
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD

from repros.harness import FULL, PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run

STEPS, COPIED_AFTER = 3, 1


class Regressor(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint, self.layer = run.checkpoint, nn.Linear(6, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self.layer, x)


def load(source: SGD, target: SGD) -> None:
    target.load_state_dict(source.state_dict())  # FAULT: both now hold the same tensors


def load_a_copy(source: SGD, target: SGD) -> None:
    target.load_state_dict(copy.deepcopy(source.state_dict()))


def load_from_bytes(source: SGD, target: SGD) -> None:
    target.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))


def by_hand(source: SGD, target: SGD, shared: bool) -> None:
    for theirs, ours in zip(source.state.values(), target.state.values(), strict=True):
        ours["momentum_buffer"] = theirs["momentum_buffer"] if shared else theirs["momentum_buffer"].clone()


def train(run: Run, hand_over: Callable[[SGD, SGD], None] = load) -> None:
    models = [run.prepare(Regressor(run)) for _ in range(2)]
    optimizers = [SGD(model.parameters(), lr=0.05, momentum=0.9) for model in models]
    for step in run.steps(STEPS):
        if step == COPIED_AFTER:
            models[1].load_state_dict(models[0].state_dict())
            hand_over(*optimizers)
        for batch in run.batches(2, 16, 6):
            for model, x in zip(models, batch, strict=True):
                with run.autocast():
                    loss = F.mse_loss(model(x).float(), torch.sin(x[:, :1]))
                run.backward(loss)
        for optimizer in optimizers:
            run.step(optimizer)


def reference(run: Run, shared: bool = False) -> None:
    train(run, partial(by_hand, shared=shared))


CASE = Case(
    "optimizer-state-shared",
    "An optimizer that loads another's state shares its momentum",
    report="https://github.com/pytorch/pytorch/issues/196083",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "One optimizer loads the state_dict of another that goes on training.",
            train,
            [PLAIN, FULL],
            [Fails(WrongValues(partial(reference, shared=True)), since="2.1", step=COPIED_AFTER)],
        ),
        fix("deepcopy", "Load a deep copy of the state.", partial(train, hand_over=load_a_copy), [PLAIN, FULL]),
        control(
            "serialized",
            "State that was serialized, as in a checkpoint file, is a copy already.",
            partial(train, hand_over=load_from_bytes),
            [PLAIN],
        ),
    ],
)
