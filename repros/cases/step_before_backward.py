"""A GAN shares one critic pass between both losses, and steps the critic before the generator's backward.
That backward still needs the critic's old weights, which the step has overwritten.

The for-loop and foreach optimizers bump the version counter, so autograd raises. A fused one writes
without bumping it, and the generator gets its gradient through the new weights. So it does under FSDP2,
with any optimizer: the step changes the shards, and backward gathers them again into the memory that was saved.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import (
    COMPILED,
    FSDP,
    FULL,
    FULL_FSDP,
    PLAIN,
    Case,
    Fails,
    Overwritten,
    Package,
    WrongValues,
    control,
    failure,
    fix,
)
from repros.harness.run import Run


class Generator(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.layers = run, nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, noise: Tensor) -> Tensor:
        with self.run.autocast():
            fake = self.run.checkpoint(self.layers, noise)
        return fake.float()


def train(run: Run, order: str = "step first", cast: bool = False, **kernel: bool) -> None:
    generator, critic = run.prepare(Generator(run)), run.prepare(nn.Linear(2, 1))
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.1, **kernel)  # type: ignore[arg-type]
    for noise in run.batches(8, 3):
        fake = generator(noise)
        with run.autocast(enabled=cast):
            score = critic(fake).float()  # SAVED: the critic's weight
        run.backward(F.softplus(score).mean(), retain_graph=True, inputs=list(critic.parameters()))
        if order != "step last":
            run.step(optimizer)  # FAULT: overwrites it
        if order == "score again":
            score = run.models[1](fake)  # outside DDP, which would wait for the critic's gradients
        run.backward(F.softplus(-score).mean(), inputs=list(generator.parameters()))
    if order == "step last":
        run.step(optimizer)
    run.step(torch.optim.SGD(generator.parameters(), lr=0.1))


def reference(run: Run, scored_by: str = "old", propagated_by: str = "old", cast: bool = False) -> None:
    """One graph per loss. The generator's takes its value from one critic and its slope from one."""
    generator, critic = run.prepare(Generator(run)), nn.Linear(2, 1)
    run.prepare(critic)
    for noise in run.batches(8, 3):
        fake = generator(noise).detach()
        with run.autocast(enabled=cast):
            run.backward(F.softplus(critic(fake).float()).mean())
    critics = {"old": (critic.weight.detach().clone(), critic.bias.detach().clone())}
    run.step(torch.optim.Adam(critic.parameters(), lr=0.1))
    critics["new"] = (critic.weight.detach(), critic.bias.detach())
    for noise in run.batches(8, 3):
        fake = generator(noise)
        with run.autocast(enabled=cast):
            value, slope = (F.linear(fake.detach(), *critics[scored_by]), F.linear(fake, *critics[propagated_by]))
        run.backward(F.softplus(-(value + (slope - slope.detach())).float()).mean())
    run.step(torch.optim.SGD(generator.parameters(), lr=0.1))


RAISES = Fails(Overwritten((2, 1), node="AsStrided", dtype="float32"), finding="overwritten")
SILENT = Fails(WrongValues(partial(reference, propagated_by="new")), finding="overwritten")
FOREACH, FUSED = Package("torch", since="1.12"), Package("torch", since="2.4")

CASE = Case(
    "step-before-backward",
    "An optimizer steps while a backward through its weights is pending",
    report="https://github.com/pytorch/pytorch/issues/39141",
    reference=reference,
    compare_buffers=True,
    clues=["AddmmBackward", "discriminator", "critic", "gan"],
    tell="the tensor has the shape of a weight or its transpose, and an optimizer steps between forward and backward",
    frequency=2,
    variants=[
        failure("reported", "Adam steps the critic between the two backwards.", train, [PLAIN, FULL], [RAISES]),
        failure("foreach", "foreach is loud too.", partial(train, foreach=True), [PLAIN], [RAISES], needs=[FOREACH]),
        failure(
            "fused", "The fused kernel is silent.", partial(train, fused=True), [PLAIN, FULL], [SILENT], needs=[FUSED]
        ),
        failure("fsdp", "Under FSDP2 even the for-loop optimizer is silent.", train, [FSDP, FULL_FSDP], [SILENT]),
        failure(
            "compiled",
            "A compiled critic saves the weight itself and not its transpose, so the message names no operator.",
            train,
            [COMPILED],
            [Fails(Overwritten((1, 2)), finding="overwritten")],
        ),
        fix(
            "score-again",
            "Run the critic again after its step. The generator trains against the new critic.",
            partial(train, order="score again"),
            [PLAIN, FULL, FULL_FSDP],
            reference=partial(reference, scored_by="new", propagated_by="new"),
        ),
        fix(
            "step-last",
            "Step after both backwards, and give each backward inputs=, or the critic learns the generator's loss too. "
            "The generator trains against the old critic.",
            partial(train, order="step last"),
            [PLAIN, FULL, FSDP, FULL_FSDP],
        ),
        control(
            "critic-under-autocast",
            "Autocast hides it by saving a cast copy of the weight.",
            partial(train, cast=True),
            [FULL],
            reference=partial(reference, cast=True),
        ),
    ],
)
