"""Failures that an exported script could overlook, and a fix that it could take for one."""

from functools import partial

import torch
from torch import nn

from repros.harness import BF16, PLAIN, Case, Fails, NonFinite, WrongValues, failure, fix


def train(run, how=""):
    student, teacher = run.prepare(nn.Linear(4, 2)), run.prepare(nn.Linear(4, 2))
    for step in run.steps(3):
        for batch in run.batches(5, 4):
            target = teacher(batch) if how == "attached" else teacher(batch).detach()
            loss = (student(batch) - target).square().mean() + 1e-3 * teacher.bias.square().sum()
            run.backward(loss * (torch.nan if how == "break" and step == 2 else 1))
        if step == 2:
            break
        if step == 1 or how == "no warm-up":
            run.step()
    if how != "no last step":
        run.step()


def accumulate(run, parts=1):
    model = run.prepare(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in run.steps(10):
        for batch in run.batches(16, 8):
            for part in batch.chunk(parts):
                with run.autocast():
                    loss = (model(part).float() - 1).square().mean()
                run.backward(loss / parts)
        run.step(optimizer)


def once(run, steps=True):
    model = run.prepare(nn.Linear(4, 2))
    for _ in run.steps(1):
        for batch in run.batches(5, 4):
            run.backward(model(batch).square().mean())
        if steps:
            run.step()


CASE = Case(
    "comparing",
    "",
    report="",
    reference=train,
    variants=[
        failure(
            "reported",
            "",
            partial(train, how="attached"),
            [PLAIN],
            [Fails(WrongValues(partial(train, how="attached")))],
        ),
        failure("break", "", partial(train, how="break"), [PLAIN], [Fails(NonFinite(), step=2)]),
        failure(
            "tail",
            "",
            partial(train, how="no last step"),
            [PLAIN],
            [Fails(WrongValues(partial(train, how="no last step")), step=2)],
        ),
        failure(
            "warm-up",
            "",
            partial(train, how="no warm-up"),
            [PLAIN],
            [Fails(WrongValues(partial(train, how="no warm-up")))],
        ),
        fix("steps", "", once, [PLAIN], reference=partial(once, steps=False)),
        fix("adam", "", partial(accumulate, parts=2), [BF16], reference=accumulate),
    ],
)
