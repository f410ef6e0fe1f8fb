"""Every backward under DDP is a collective, and collectives are paired by their order alone. A rank that
skips a batch is one behind from then on: its next gradients are averaged with the others' last, and at the
end of the epoch it waits in the barrier while they wait in a backward that it never runs.

Nothing is raised until the process group's time-out, which is ten minutes with NCCL and thirty with gloo.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from repros.harness import FULL, ONE_RANK, TWO_RANKS, Case, Fails, Hangs, control, failure, fix
from repros.harness.run import Run

UNEVEN = ((5, 6, 4, 5), (5, 6, 1, 5))  # the length of each rank's batch in each step
EVEN = ((5, 6, 1, 5), (5, 6, 1, 5))
SHORTEST = 3
Lengths = tuple[tuple[int, ...], ...]


class Model(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.layer = run, nn.Linear(4, 2)

    def forward(self, x: Tensor) -> Tensor:
        with self.run.autocast():
            return self.run.checkpoint(self.layer, x).float().square().mean()


def train(run: Run, short: str = "skip", lengths: Lengths = UNEVEN) -> None:
    model = run.prepare(Model(run))
    for step in run.steps(4):
        (batch,) = (each[: lengths[run.shard][step]] for each in run.batches(6, 4))
        is_usable = torch.tensor(int(len(batch) >= SHORTEST), device=run.device)
        if short == "agree":
            dist.all_reduce(is_usable, dist.ReduceOp.MIN)
        if not is_usable and short != "weigh zero":
            continue  # FAULT: each rank decides for itself
        run.backward(model(batch) * is_usable)  # FAULT shows here
        run.step()
    dist.barrier()


def reference(run: Run, needs_all: bool = True, lengths: Lengths = UNEVEN) -> None:
    model = run.prepare(Model(run))
    for step in run.steps(4):
        batches = [batch[: lengths[run.shard][step]] for batch in run.batches(6, 4)]
        usable = [batch for batch in batches if len(batch) >= SHORTEST]
        if len(usable) == len(batches) or (usable and not needs_all):
            for batch in usable:
                run.backward(model(batch))
            run.step()


CASE = Case(
    "rank-skips-batch",
    "One rank skips a batch, and the job hangs",
    report="https://github.com/NVIDIA-NeMo/Automodel/pull/2468",
    reference=reference,
    compare_buffers=True,
    clues=["ALLREDUCE", "barrier"],
    symptoms=[
        "Watchdog caught collective operation timeout",
        "Some NCCL operations have failed or timed out",
        "ms for recv operation to complete",
        "ms for send operation to complete",
        "Detected mismatch between collectives on ranks",
        "failed to pass monitoredBarrier",
    ],
    tell="every rank is alive, and one has run fewer collectives; a dead rank or a broken network also times out",
    frequency=2,
    variants=[
        failure(
            "reported",
            "Rank 1 finds its third batch too short, and goes on to the next.",
            train,
            [TWO_RANKS, FULL],
            [Fails(Hangs({0: "run.backward(", 1: "dist.barrier()"}), finding="collective-mismatch")],
        ),
        fix(
            "agree",
            "Have the ranks agree to skip. It costs a collective in every step, and the others' good batches.",
            partial(train, short="agree"),
            [TWO_RANKS, FULL],
        ),
        fix(
            "weigh-zero",
            "Run the backward on a loss of weight zero. That step's gradient is smaller by the rank's share.",
            partial(train, short="weigh zero"),
            [TWO_RANKS, FULL],
            reference=partial(reference, needs_all=False),
        ),
        control(
            "both-skip",
            "Ranks that happen to skip the same batch stay paired.",
            partial(train, lengths=EVEN),
            [ONE_RANK, TWO_RANKS],
            reference=partial(reference, lengths=EVEN),
        ),
    ],
)
