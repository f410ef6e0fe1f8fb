"""Autocast casts each weight once per block and caches the copy. When the first use is under no_grad, as
when making pseudo-targets, the cached copy has no history, and the training forward that follows reuses
it. Every weight that autocast casts then gets no gradient, while the float32 layers train on.
"""

from functools import partial

import torch
from torch import Tensor, nn

from repros.harness import BF16, FULL, PLAIN, Case, Fails, NoGradient, Raises, control, failure, fix
from repros.harness.run import Run


class SelfTaught(nn.Module):
    def __init__(self, run: Run, affine: bool) -> None:
        super().__init__()
        self.checkpoint = run.checkpoint
        self.linear, self.norm = nn.Linear(4, 8), nn.LayerNorm(8, elementwise_affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self.norm, self.linear(x).float())


def train(run: Run, clear: bool = False, cache: bool = True, target_first: bool = True, affine: bool = True) -> None:
    teacher = SelfTaught(run, affine)
    model = run.prepare(teacher)
    for batch in run.batches(6, 4):
        with run.autocast(cache_enabled=cache):
            early = None if target_first else model(batch + 0.3)
            with torch.no_grad():  # FAULT: caches weights that have no history
                target = teacher(batch)
            if clear:
                torch.clear_autocast_cache()
            prediction = model(batch + 0.3) if early is None else early
        run.backward((prediction - target).square().mean())
    run.step()


def reference(run: Run, affine: bool = True) -> None:
    model = run.prepare(SelfTaught(run, affine))
    for batch in run.batches(6, 4):
        with run.autocast():
            prediction, target = model(batch + 0.3), model(batch).detach()
        run.backward((prediction - target).square().mean())
    run.step()


NO_HISTORY = Raises("RuntimeError", "does not require grad and does not have a grad_fn")

CASE = Case(
    "autocast-cache",
    "Autocast's cache, filled under no_grad, loses weight gradients",
    report="https://github.com/pytorch/pytorch/issues/65766",
    reference=reference,
    compare_buffers=True,
    tell="a layer runs under no_grad and then with gradients, inside one autocast block",
    variants=[
        failure(
            "reported",
            "Targets are made under no_grad in the same autocast block.",
            train,
            [BF16, FULL],
            [Fails(NoGradient(("linear.weight", "linear.bias")), before="2.11", finding="no-gradient")],
        ),
        failure(
            "only-cast-weights",
            "With no float32 layer left to train, it raises.",
            partial(train, affine=False),
            [BF16],
            [Fails(NO_HISTORY, before="2.11", finding="no-gradient")],
            reference=partial(reference, affine=False),
        ),
        fix(
            "clear-cache",
            "Call torch.clear_autocast_cache(). The weights are cast once more.",
            partial(train, clear=True),
            [BF16, FULL],
        ),
        fix(
            "no-cache",
            "Pass cache_enabled=False. Every use casts its weight anew.",
            partial(train, cache=False),
            [BF16, FULL],
        ),
        control(
            "target-last",
            "When the training forward fills the cache, the copies have history.",
            partial(train, target_first=False),
            [BF16],
        ),
        control("no-autocast", "In float32 nothing is cast.", train, [PLAIN]),
    ],
)
