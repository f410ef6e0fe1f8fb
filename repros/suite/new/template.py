"""Say in a paragraph what goes wrong, and why. `repros show` prints this as the cause.

As it stands, this file shows an in-place add over the output that a sigmoid saved. Put your own model,
failure and fix in its place.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from repros.harness import FULL_REENTRANT, PLAIN, Case, Fails, Overwritten, control, failure, fix
from repros.harness.run import Run


def in_place(hidden: Tensor) -> Tensor:
    gate = hidden.sigmoid()  # SAVED: its output
    gate += 1  # FAULT: overwrites it
    return gate


def out_of_place(hidden: Tensor) -> Tensor:
    return hidden.sigmoid() + 1


def before_saving(hidden: Tensor) -> Tensor:
    hidden *= 0.5
    return (hidden.tanh() + 3) / 2


def written_out(hidden: Tensor) -> Tensor:
    """The same mathematics another way, to judge the others by."""
    return (1 / (1 + (-hidden.float()).exp())).to(hidden.dtype) + 1


class Model(nn.Module):
    def __init__(self, run: Run, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.checkpoint, self.activation = run.checkpoint, activation
        self.stem, self.layer = nn.Linear(4, 8), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(lambda x: self.activation(self.layer(x)), self.stem(x))


def train(run: Run, activation: Callable[[Tensor], Tensor] = in_place) -> None:
    model = run.prepare(Model(run, activation))  # on the device, and under DDP, FSDP2 or compile as the setup says
    for _ in run.steps(2):  # each has new data, and each is judged
        for batch in run.batches(6, 4):
            with run.autocast():
                loss = model(batch).float().square().mean()
            run.backward(loss)
        run.step()


CASE = Case(
    "new-case",
    "One line on what fails",
    report="a link to the report",
    reference=partial(train, activation=written_out),
    compare_buffers=True,  # such as BatchNorm's statistics, once the model has some
    variants=[
        failure(
            "reported",
            "The failure as it was reported.",
            train,
            [PLAIN, FULL_REENTRANT],
            # Or Raises, Hangs, Crashes, WrongValues, NoGradient, NonFinite, ReplicasPart, SkippedStep, SmallStep...
            # Add since= and before= from what `repros bisect` finds.
            [Fails(Overwritten((6, 8), node="Sigmoid"), finding="overwritten")],
        ),
        fix(
            "out-of-place",
            "The smallest change that fixes it, and what that changes about training.",
            partial(train, activation=out_of_place),
            [PLAIN, FULL_REENTRANT],
        ),
        control(
            "write-first",
            "One ingredient changed: a write ahead of the save is fine.",
            partial(train, activation=before_saving),
            [PLAIN],
        ),
    ],
)
