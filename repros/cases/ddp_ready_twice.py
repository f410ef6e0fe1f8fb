"""A reentrant checkpoint runs a backward of its own, which accumulates its parameters' gradients at once.
A block that is checkpointed twice therefore accumulates twice, and DDP, which reduces each gradient after
its one accumulation, refuses the second.
"""

from functools import partial

from torch import Tensor, nn

from repros.harness import FULL, FULL_REENTRANT, ONE_RANK, REENTRANT, Case, Fails, Raises, Setup, control, failure, fix
from repros.harness.run import Run


class Looped(nn.Module):
    def __init__(self, run: Run, repeats: int, whole_loop: bool) -> None:
        super().__init__()
        self.checkpoint, self.repeats, self.whole_loop = run.checkpoint, repeats, whole_loop
        self.stem, self.block = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        turns = [self.block] * self.repeats
        for block in [nn.Sequential(*turns)] if self.whole_loop else turns:
            x = self.checkpoint(block, x)  # FAULT: each turn accumulates the same gradients
        return x


def train(run: Run, repeats: int = 2, whole_loop: bool = False, **ddp_options: bool) -> None:
    model = run.prepare(Looped(run, repeats, whole_loop), **ddp_options)
    for batch in run.batches(3, 4):
        with run.autocast():
            loss = model(batch).float().square().mean()
        run.backward(loss)
    run.step()


DDP_REENTRANT = Setup(ranks=1, checkpoint="reentrant")

CASE = Case(
    "ddp-ready-twice",
    "DDP marks a parameter ready twice under reentrant checkpointing",
    report="https://github.com/huggingface/accelerate/issues/389",
    reference=train,
    well_conditioned=True,
    compare_buffers=True,
    tell="one block, or one tied weight, runs in two reentrant checkpoints",
    frequency=3,
    variants=[
        failure(
            "reported",
            "One block is checkpointed twice inside a DDP model.",
            train,
            [DDP_REENTRANT, FULL_REENTRANT],
            [Fails(Raises("RuntimeError", "Expected to mark a variable ready only once"), finding="ready-twice")],
        ),
        fix(
            "non-reentrant",
            "Pass use_reentrant=False. Training is unchanged.",
            train,
            [Setup(ranks=1, checkpoint="non-reentrant"), FULL],
        ),
        fix(
            "static-graph",
            "Pass static_graph=True to DDP. Every step must then use the same graph.",
            partial(train, static_graph=True),
            [DDP_REENTRANT, FULL_REENTRANT],
        ),
        fix(
            "one-checkpoint",
            "Checkpoint the whole loop. Recomputing then holds every turn's activations.",
            partial(train, whole_loop=True),
            [DDP_REENTRANT, FULL_REENTRANT],
        ),
        control("no-ddp", "Without DDP, accumulating twice is fine.", train, [REENTRANT]),
        control("no-checkpoint", "One backward sums both uses first.", train, [ONE_RANK]),
        control(
            "used-once",
            "A block that runs once accumulates once.",
            partial(train, repeats=1),
            [DDP_REENTRANT],
            reference=partial(train, repeats=1),
        ),
    ],
)
