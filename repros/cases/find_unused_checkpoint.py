"""With find_unused_parameters=True, DDP searches the graph of the forward's output, and marks every parameter
that it does not find as ready. A reentrant checkpoint runs its forward without a graph, so its parameters are
not found. Its backward then gives them a gradient after all, and DDP marks them a second time.
"""

from functools import partial

from torch import Tensor, nn

from repros.harness import FULL, FULL_REENTRANT, ONE_RANK, REENTRANT, Case, Fails, Raises, Setup, control, failure, fix
from repros.harness.run import Run


class Stack(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint, self.stem = run.checkpoint, nn.Linear(4, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = self.checkpoint(block, x)  # FAULT: it hides the block from DDP's search
        return x


def train(run: Run, search: bool = True) -> None:
    model = run.prepare(Stack(run), find_unused_parameters=search)
    for _ in run.steps(2):
        for batch in run.batches(3, 4):
            with run.autocast():
                loss = model(batch).float().square().mean()
            run.backward(loss)
        run.step()


DDP_REENTRANT = Setup(ranks=1, checkpoint="reentrant")
READY_TWICE = Raises("RuntimeError", "Expected to mark a variable ready only once")

CASE = Case(
    "find-unused-checkpoint",
    "find_unused_parameters cannot see into a reentrant checkpoint",
    report="https://github.com/huggingface/transformers/pull/4659",
    reference=train,
    well_conditioned=True,
    compare_buffers=True,
    clues=["find_unused_parameters=True"],
    tell="DDP has find_unused_parameters=True, which transformers' Trainer may set for you",
    frequency=2,
    variants=[
        failure(
            "reported",
            "Each block is checkpointed once, in a DDP model that searches for unused parameters.",
            train,
            [DDP_REENTRANT, FULL_REENTRANT],
            [Fails(READY_TWICE, step=0, finding="ready-twice")],
        ),
        fix(
            "non-reentrant",
            "Pass use_reentrant=False, which leaves a graph to search. Training is unchanged.",
            train,
            [Setup(ranks=1, checkpoint="non-reentrant"), FULL],
        ),
        fix(
            "no-search",
            "Turn find_unused_parameters off. Every parameter must then be used in every step.",
            partial(train, search=False),
            [DDP_REENTRANT, FULL_REENTRANT],
        ),
        control("no-ddp", "Without DDP nothing searches.", train, [REENTRANT]),
        control("no-checkpoint", "With no checkpoint the search finds every block.", train, [ONE_RANK]),
    ],
)
