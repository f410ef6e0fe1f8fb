"""A case as a user writes it from docs/adding-a-case.md. Leave it as it is: it has to keep working."""

from functools import partial

from torch import nn

from repros.compat import no_buffer_sync
from repros.harness import FULL, PLAIN, Case, Fails, NoGradient, Overwritten, Setup, control, failure, fix


class Model(nn.Module):
    def __init__(self, run, activation):
        super().__init__()
        self.checkpoint, self.activation = run.checkpoint, activation
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.checkpoint(self.head, self.activation(self.stem(x)))


def in_place(hidden):
    grown = hidden.exp()  # SAVED
    grown += 1  # FAULT
    return grown


def train(run, activation):
    model = run.prepare(Model(run, activation), **no_buffer_sync())
    for batch in run.batches(6, 4):
        with run.autocast():
            loss = model(batch).float().square().mean()
        run.backward(loss)
        run.note(rows=len(batch))
    run.step(clip=10.0)


def out_of_place(hidden):
    return hidden.exp() + 1


def detached(hidden):
    return out_of_place(hidden.detach())


def reordered(hidden):
    return 1 + hidden.exp()


CASE = Case(
    "documented",
    "An in-place add overwrites what exp saved",
    "https://example.org/report",
    partial(train, activation=reordered),
    [
        failure(
            "reported",
            "In place.",
            partial(train, activation=in_place),
            [PLAIN, Setup("float32", 1, False, "none")],
            [Fails(Overwritten((6, 8), node="Exp"), since="1.11", finding="overwritten")],
        ),
        fix("out-of-place", "A new tensor.", partial(train, activation=out_of_place), [PLAIN, FULL]),
        control(
            "detached",
            "No error, but the stem no longer trains.",
            partial(train, activation=detached),
            [PLAIN],
            [Fails(NoGradient(["stem.*"]), where={"ranks": 0})],
        ),
    ],
)
