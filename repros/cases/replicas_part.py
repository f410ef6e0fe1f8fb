"""DDP never compares its replicas. They stay equal only because each steps on the same averaged gradients,
and it averages only after a forward through its wrapper, and only the parameters that it was built with.

So calling `model.module` trains every rank on its own data, and an adapter that is attached after wrapping
does the same by itself. Nothing is raised, and the saved model is rank 0's.
"""

from functools import partial

from torch import Tensor, nn

from repros.harness import FULL, ONE_RANK, TWO_RANKS, Case, Fails, ReplicasPart, control, failure, fix
from repros.harness.run import Run


class Policy(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.checkpoint = run.checkpoint
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.adapter: nn.Module = nn.Identity()

    def forward(self, states: Tensor) -> Tensor:
        return self.adapter(self.checkpoint(self.body, states))


def train(run: Run, unwrapped: bool = False, adapter: str = "none") -> None:
    policy, extra = Policy(run), nn.Linear(8, 8)
    if adapter == "before wrapping":
        policy.adapter = extra
    model = run.prepare(policy)
    if adapter == "after wrapping":
        policy.adapter = extra.to(run.device)  # FAULT: DDP does not know of it
    for _ in run.steps(3):
        for states in run.batches(5, 4):
            with run.autocast():
                logits = (policy if unwrapped else model)(states)  # FAULT, if it goes round the wrapper
            run.backward(-logits.float().log_softmax(-1)[:, 0].mean())
        run.step()


WITH_ADAPTER = partial(train, adapter="before wrapping")

CASE = Case(
    "replicas-part",
    "DDP's replicas part, as gradients go unaveraged",
    report="https://github.com/jingyaogong/minimind/issues/853",
    reference=train,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "The training forward calls the network inside the DDP wrapper.",
            partial(train, unwrapped=True),
            [TWO_RANKS, FULL],
            [Fails(ReplicasPart(), step=0, finding="ranks-differ")],
        ),
        failure(
            "adapter-added-late",
            "An adapter is attached after DDP was built (https://github.com/hao-ai-lab/FastVideo/pull/1666).",
            partial(train, adapter="after wrapping"),
            [TWO_RANKS, FULL],
            [Fails(ReplicasPart("adapter.*"), step=0, finding="ranks-differ")],
            reference=WITH_ADAPTER,
        ),
        fix("call-the-wrapper", "Call the wrapper for every forward that is trained on.", train, [TWO_RANKS, FULL]),
        fix(
            "adapter-first",
            "Attach the adapter, and then wrap.",
            WITH_ADAPTER,
            [TWO_RANKS, FULL],
            reference=WITH_ADAPTER,
        ),
        control(
            "one-rank",
            "A single rank has nothing to average, so both mistakes pass a trial on one GPU.",
            partial(train, unwrapped=True, adapter="after wrapping"),
            [ONE_RANK],
            reference=WITH_ADAPTER,
        ),
    ],
)
