"""Backward frees what each node saved as it passes. A tensor that two losses share brings its history along,
so the first backward frees that part, and the second finds it gone.

A GAN meets this when the critic trains on generated images that were not detached. Features that were
computed once, ahead of the loop, meet it in the second step.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repros.harness import FULL, PLAIN, Case, Fails, Raises, control, failure, fix
from repros.harness.run import Run


class Network(nn.Module):
    def __init__(self, run: Run, inputs: int, outputs: int) -> None:
        super().__init__()
        self.run, self.layers = run, nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))

    def forward(self, x: Tensor) -> Tensor:
        with self.run.autocast():
            return self.run.checkpoint(self.layers, x).float()  # FAULT, if its graph serves two backward passes


def critic_loss(critic: nn.Module, fake: Tensor, real: Tensor) -> Tensor:
    fake_score, real_score = critic(torch.cat([fake, real])).chunk(2)
    return (F.softplus(fake_score) + F.softplus(-real_score)).mean()


def train(run: Run, detach: bool = False, retain: bool = False, generate_twice: bool = False) -> None:
    generator, critic = run.prepare(Network(run, 3, 4)), run.prepare(Network(run, 4, 1))
    generator_optimizer, critic_optimizer = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    for _ in run.steps(2):
        batches = [batch.split([3, 4], dim=1) for batch in run.batches(6, 7)]
        with torch.set_grad_enabled(not generate_twice):
            fakes = [generator(noise) for noise, _ in batches]
        for fake, (_, real) in zip(fakes, batches, strict=True):
            loss = critic_loss(critic, fake.detach() if detach else fake, real)  # FAULT: it frees the generator's graph
            run.backward(loss, retain_graph=retain)
        run.step(critic_optimizer)
        generator_optimizer.zero_grad()
        for fake in [generator(noise) for noise, _ in batches] if generate_twice else fakes:
            score = run.models[1](fake)  # outside DDP, which would wait for the critic's gradients
            run.backward(F.softplus(-score).mean(), inputs=list(generator.parameters()))
        run.step(generator_optimizer)


def train_on_features(run: Run, detach: bool = False, count: int = 3, embed_in_loop: bool = False) -> None:
    embedder, model = nn.Embedding(50, 8).to(run.device), run.prepare(Network(run, 8, 2))
    columns = [(10 * batch).long() % 50 for batch in run.batches(12)]
    stored = [embedder(words) for words in columns]  # FAULT: every batch shares this node
    for step in run.steps(count):
        rows = slice(4 * step, 4 * step + 4)
        for words, features in zip(columns, stored, strict=True):
            batch = embedder.weight.detach()[words[rows]] if embed_in_loop else features[rows]
            run.backward(F.cross_entropy(model(batch.detach() if detach else batch), words[rows] % 2))
        run.step()


FREED = Raises("RuntimeError", "Trying to backward through the graph a second time")
LOOKED_UP = partial(train_on_features, embed_in_loop=True)

CASE = Case(
    "second-backward",
    "A second backward reaches a graph that the first one freed",
    report="https://github.com/pytorch/examples/issues/116",
    reference=partial(train, generate_twice=True),
    compare_buffers=True,
    clues=["discriminator"],
    tell="two backward calls, or two steps, use one tensor that was computed once",
    frequency=3,
    variants=[
        failure(
            "reported",
            "A GAN's critic and generator both backpropagate through one generated batch.",
            train,
            [PLAIN, FULL],
            [Fails(FREED, step=0, finding="graph-reused")],
        ),
        failure(
            "precomputed-features",
            "Every step reads features that were embedded once (https://github.com/pyg-team/pytorch-frame/pull/229).",
            train_on_features,
            [PLAIN, FULL],
            [Fails(FREED, step=1, finding="graph-reused")],
            reference=LOOKED_UP,
        ),
        fix(
            "detach",
            "Give the critic's own loss fake.detach(), and the generator's fake itself. Training is unchanged.",
            partial(train, detach=True),
            [PLAIN, FULL],
        ),
        fix(
            "detach-features",
            "Store the features detached. The embedder does not train.",
            partial(train_on_features, detach=True),
            [PLAIN, FULL],
            reference=LOOKED_UP,
        ),
        control(
            "retain-graph",
            "retain_graph=True keeps what was saved, for a backward through the generator that is thrown away.",
            partial(train, retain=True),
            [PLAIN],
        ),
        control(
            "one-step",
            "The stored features serve one backward well.",
            partial(train_on_features, count=1),
            [PLAIN],
            reference=partial(LOOKED_UP, count=1),
        ),
    ],
)
