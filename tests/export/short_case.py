"""A user's case with next to no code, so that nothing which its script adds is made up for."""

from functools import partial

from torch import nn

from repros.harness import PLAIN, Case, Fails, NoGradient, failure, fix


def train(run, cut=True, scale=1):
    generator, critic = run.prepare(nn.Linear(2, 2)), run.prepare(nn.Linear(2, 1))
    for _ in run.steps(2):
        for noise in run.batches(4, 2):
            fake = generator(noise * scale / scale)
            run.backward(critic(fake.detach() if cut else fake).mean())  # FAULT
        run.step()


CASE = Case(
    "short",
    "The generator gets no gradient",
    report="a GAN loop",
    reference=partial(train, cut=False, scale=3),
    variants=[
        failure("reported", "As reported.", train, [PLAIN], [Fails(NoGradient("0.*"))]),
        fix("no-detach", "Drop the detach.", partial(train, cut=False), [PLAIN]),
    ],
)
