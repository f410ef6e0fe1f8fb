"""A checkpoint runs its block a second time during backward, and BatchNorm updates its running statistics
again. The gradients are right and nothing is raised, but the momentum is no longer the one that was set,
so the model evaluates differently from one trained without checkpointing.
"""

from functools import partial

import torch
from torch import Tensor, nn

from repros.harness import FULL, FULL_REENTRANT, NON_REENTRANT, PLAIN, Case, Fails, WrongValues, control, failure, fix
from repros.harness.run import Run

MOMENTUM = 0.1


class Normed(nn.Module):
    def __init__(self, run: Run, momentum: float = MOMENTUM, norm_inside: bool = True) -> None:
        super().__init__()
        self.checkpoint, self.norm_inside = run.checkpoint, norm_inside
        self.stem, self.linear = nn.Linear(4, 6), nn.Linear(6, 6, bias=False)
        self.norm = nn.BatchNorm1d(6, momentum=momentum)

    def normalise(self, hidden: Tensor) -> Tensor:
        normed = self.norm(hidden.float())  # FAULT: runs twice inside a checkpoint
        return normed.tanh()

    def forward(self, x: Tensor) -> Tensor:
        if not self.norm_inside:
            return self.normalise(self.checkpoint(self.linear, self.stem(x)))
        return self.checkpoint(lambda x: self.normalise(self.linear(x)), self.stem(x))


def train(run: Run, momentum: float = MOMENTUM, norm_inside: bool = True) -> None:
    model = run.prepare(Normed(run, momentum, norm_inside))
    for batch in run.batches(8, 4):
        with run.autocast():
            loss = (model(batch) - 1).square().mean()
        run.backward(loss)
    run.step()


def reference(run: Run, updates: int = 1, counted: int = 1) -> None:
    """The statistics are written out by hand, as after that many `updates` with the same batch."""
    model = Normed(run)
    run.prepare(model)
    kept = (1 - MOMENTUM) ** updates  # of the initial mean 0 and variance 1
    for batch in run.batches(8, 4):
        with run.autocast():
            hidden = model.linear(model.stem(batch)).float()
        run.backward((model.normalise(hidden) - 1).square().mean())
        model.norm.running_mean = (1 - kept) * hidden.detach().mean(0)
        model.norm.running_var = kept + (1 - kept) * hidden.detach().var(0)
    model.norm.num_batches_tracked = torch.tensor(counted, device=run.device)
    run.step()


CASE = Case(
    "batchnorm-stats-twice",
    "Checkpointing updates BatchNorm's running statistics twice",
    report="https://github.com/pfnet/pytorch-pfn-extras/pull/117",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "BatchNorm sits inside a checkpoint of either kind.",
            train,
            [NON_REENTRANT, FULL, FULL_REENTRANT],
            [Fails(WrongValues(partial(reference, updates=2, counted=2)), finding="recompute-differs")],
        ),
        fix(
            "smaller-momentum",
            "Use 1 - sqrt(1 - momentum), so that two updates make one. num_batches_tracked still doubles.",
            partial(train, momentum=1 - (1 - MOMENTUM) ** 0.5),
            [NON_REENTRANT, FULL],
            reference=partial(reference, counted=2),
        ),
        fix(
            "norm-outside",
            "Leave BatchNorm out of the checkpoint. Its activations stay in memory.",
            partial(train, norm_inside=False),
            [NON_REENTRANT, FULL],
        ),
        control("no-checkpoint", "Without a checkpoint there is one update.", train, [PLAIN]),
    ],
)
