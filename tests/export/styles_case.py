"""Ways to write a training that `export` has to rewrite without changing what it does."""

from functools import partial

import torch
from torch import nn

from repros.harness import FP16, NON_REENTRANT, ONE_RANK, PLAIN, Case, Fails, Notes, control, failure

torch.nn.init.gain = 1  # a statement that changes an imported name


class Net(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.recompute, self.layer = recompute, nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))

    def forward(self, x):
        return self.recompute(self.layer, x)


def plainly(run):
    model = run.prepare(Net(run.checkpoint))
    for _ in run.steps(2):
        for batch in run.batches(3, 4):
            with run.autocast():
                loss = model(batch).float().sum()
            run.backward(loss)
        run.step(clip=0.5)


# fmt: off
def otherwise(run, optimizer=None, device=None):
    models = [run.prepare(Net(run.checkpoint))]
    for steps in run.steps(2):
        device = run.device
        for batch in run.batches(3, 4):
            with torch.enable_grad(), run.autocast():  # é
                label, loss = f"é {run.steps_done} {run.setup.dtype}", models[0](batch.to(device)).float().sum()
            if label: run.backward(  # noqa: E701
                loss
            )
            break
        if run.setup.fsdp:
            run.step(optimizer, 9)
        elif run.setup.scaler or steps >= 0: run.step(optimizer, 0.5)  # noqa: E701
# fmt: on


def resumed(run):
    model = run.prepare(Net(run.checkpoint))
    for step in run.steps(2):
        if step:
            saved = run.save()
            run.restart()
            model = run.prepare(Net(run.checkpoint))
            run.load(saved)  # with the state of the dropout's draws
        with run.autocast():
            loss = model(next(run.batches(3, 4))).float().sum()
        run.backward(loss)
        run.step(None, clip=0.5)


def noted(run, word="right"):
    for batch in run.batches(3, 4):
        run.backward(run.prepare(nn.Linear(4, 1))(batch).sum())
    run.note(word=word)
    run.step()


CASE = Case(
    "styles",
    "",
    report="",
    reference=plainly,
    variants=[
        failure("reported", "", partial(noted, word="it's"), [PLAIN], [Fails(Notes({"word": "it's"}))], noted),
        control("otherwise", "", otherwise, [PLAIN, FP16, NON_REENTRANT, ONE_RANK]),
        control("resumed", "", resumed, [PLAIN, FP16]),
    ],
)
