"""DDP reduces a bucket of gradients once every parameter in it has one. A layer whose output the loss never
reads, such as an encoder's pooler in a tagging model, keeps its bucket waiting.

The first step raises nothing, and each rank steps on its own gradients. The error comes from the next
forward.
"""

from functools import partial

from torch import Tensor, nn

from repros.harness import FSDP, FULL, ONE_RANK, PLAIN, Case, Fails, Raises, control, failure, fix
from repros.harness.run import Run


class Tagger(nn.Module):
    def __init__(self, run: Run, pools: bool) -> None:
        super().__init__()
        self.checkpoint, self.pools = run.checkpoint, pools
        self.encoder, self.pooler, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        tokens = self.encoder(x).tanh()
        return tokens, self.pooler(tokens[:, 0]) if self.pools else None  # FAULT: nothing reads the pooled vector

    def forward(self, x: Tensor) -> Tensor:
        tokens, _ = self.encode(x)
        return self.checkpoint(self.head, tokens)


def train(run: Run, pools: bool = True, frozen: bool = False, count: int = 3, **ddp_options: bool) -> None:
    tagger = Tagger(run, pools)
    tagger.pooler.requires_grad_(not frozen)
    model = run.prepare(tagger, **ddp_options)
    for _ in run.steps(count):
        for batch in run.batches(2, 5, 4):
            with run.autocast():
                loss = model(batch).float().square().mean()
            run.backward(loss)
        run.step()


UNREDUCED = Raises("RuntimeError", "Expected to have finished reduction in the prior iteration")

CASE = Case(
    "ddp-unused-parameter",
    "DDP waits for an unused parameter, and fails in the second step",
    report="https://github.com/huggingface/peft/issues/951",
    reference=partial(train, pools=False),
    well_conditioned=True,
    compare_buffers=True,
    clues=["pooler"],
    symptoms=["Parameter indices which did not receive grad", "Parameters which did not receive grad"],
    tell="the parameters that it lists belong to a layer whose output the loss never reads",
    frequency=3,
    variants=[
        failure(
            "reported",
            "A tagger under DDP computes a pooled vector and drops it.",
            train,
            [ONE_RANK, FULL],
            [Fails(UNREDUCED, step=1, finding="no-gradient")],
        ),
        fix(
            "freeze",
            "Freeze the pooler before DDP is built. Training is unchanged.",
            partial(train, frozen=True),
            [ONE_RANK, FULL],
            reference=partial(train, pools=False, frozen=True),
        ),
        fix(
            "find-unused",
            "Pass find_unused_parameters=True. DDP then searches the graph in every step.",
            partial(train, find_unused_parameters=True),
            [ONE_RANK, FULL],
        ),
        control("no-ddp", "Without DDP the pooler just gets no gradient.", train, [PLAIN]),
        control("fsdp", "FSDP2 reduces the gradients that there are, and waits for no other.", train, [FSDP]),
        control(
            "one-step",
            "It is the second forward that raises.",
            partial(train, count=1),
            [ONE_RANK],
            reference=partial(train, pools=False, count=1),
        ),
    ],
)
