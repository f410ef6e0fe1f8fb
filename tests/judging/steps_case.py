"""Trainings of several steps, each of them sound but for what `how` says, from step `at` on."""

from functools import partial

import torch
from torch import nn

from repros.harness import (
    COMPILED,
    FP16,
    FSDP,
    FULL,
    FULL_FSDP,
    PLAIN,
    TWO_RANKS,
    Case,
    Fails,
    NoGradient,
    NonFinite,
    Raises,
    ReplicasPart,
    SkippedStep,
    SmallStep,
    WrongGradient,
    control,
    failure,
)


def build(run, how):
    net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))  # three rows do not shard evenly
    if "uncompiled" in how:
        net.forward = torch.compiler.disable(net.forward)
    model = run.prepare(net, units=[net[0]])
    return net, model, torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)


def spoil(run, net, optimizer, how):
    weight = net[0].weight
    for word, factor in {"double": 2, "nudge": 1.01, "nan": float("nan")}.items():
        if word in how:
            weight.grad *= factor
    if "last shard" in how and run.shard == 1:
        weight.grad.to_local()[-1] *= 2
    if "other too" in how:
        net[2].weight.grad *= 2
    if "cut" in how:
        weight.grad = None
    if "half" in how:
        for parameter in net.parameters():
            parameter.grad /= 2
    if "slow" in how:
        optimizer.param_groups[0]["lr"] = 0.05
    if "raise" in how:
        raise RuntimeError("as reported")


def train(run, how="", at=1, count=3):
    how = how.split(", ")
    net, model, optimizer = build(run, how)
    for step in run.steps(count):
        is_due = step == at or (step > at and "once" not in how)
        if is_due and "resume" in how:
            saved = run.save() if "forget momentum" in how else run.save(optimizer)
            run.restart()
            net, model, optimizer = build(run, how)
            if "forget all" not in how:
                run.load(saved, *([] if "forget momentum" in how else [optimizer]))
        for batch in run.micro_batches(model, 2, 5, 4):
            with run.autocast():
                output = (net if is_due and "unwrapped" in how else model)(batch)
            run.backward(output.float().square().mean())
            run.note(first=batch[0, 0].item())
        if is_due:
            spoil(run, net, optimizer, how)
        if is_due and "skip" in how:
            run.step(torch.optim.SGD(net.parameters(), lr=0))
        else:
            run.step(optimizer)
    if "eval" in how:  # which leaves FSDP2's root unsharded
        with torch.no_grad():
            model(batch)


EVERYWHERE = [PLAIN, FULL, FSDP, FULL_FSDP]
RAISED = Raises(RuntimeError, "as reported")
# What a variant does, where, and the failure that it declares.
DECLARED = {
    "reported": ("raise", [PLAIN, FSDP], Fails(RAISED, step=1)),
    "raises-early": ("raise", [PLAIN], Fails(RAISED, step=2)),
    "nan": ("nan", [PLAIN, FULL, FSDP], Fails(NonFinite("0.weight"), step=1)),
    "nan-early": ("nan", [PLAIN], Fails(NonFinite("0.weight"), step=2)),
    "nan-late": ("nan", [PLAIN], Fails(NonFinite("0.weight"), step=0)),
    "nan-in-fewer": ("nan", [PLAIN], Fails(NonFinite("0.*"), step=1)),
    "nan-and-more": ("nan, other too", [PLAIN], Fails(NonFinite("0.weight"), step=1)),
    "nan-misnamed": ("nan", [PLAIN], Fails(NonFinite(["0.weight", "1.weight"]), step=1)),
    "only-wrong": ("double", [PLAIN], Fails(NonFinite("0.weight"), step=1)),
    "race": ("double", [PLAIN], Fails(WrongGradient("0.weight"), step=1)),
    "race-too-slight": ("nudge", [PLAIN], Fails(WrongGradient("0.weight"), step=1)),
    "race-nan": ("nan", [PLAIN], Fails(WrongGradient("0.weight"), step=1)),
    "cut": ("cut", [PLAIN], Fails(NoGradient("0.weight"), step=1)),
    "cut-once": ("cut, once", [PLAIN], Fails(NoGradient("0.weight"), step=1)),
    "apart": ("unwrapped", [TWO_RANKS], Fails(ReplicasPart(), step=1)),
    "apart-in-more": ("unwrapped", [TWO_RANKS], Fails(ReplicasPart("0.*"), step=1)),
    "apart-and-wrong": ("unwrapped, double", [TWO_RANKS], Fails(ReplicasPart(), step=1)),
    "not-apart": ("double", [TWO_RANKS], Fails(ReplicasPart(), step=1)),
    "overflow": ("nan", [FP16], Fails(SkippedStep(non_finite="0.weight"), step=1)),
    "overflow-once": ("nan, once", [FP16], Fails(SkippedStep(non_finite="0.weight"), step=1)),
    "not-skipped": ("slow", [PLAIN], Fails(SkippedStep(), step=1)),
    "small-gradient": ("half", [PLAIN, FULL], Fails(SmallStep(0.5), step=1)),
    "small-rate": ("slow", [PLAIN], Fails(SmallStep(0.5, of="rate"), step=1)),
    "other-share": ("half", [PLAIN], Fails(SmallStep(0.25), step=1)),
}
UNDECLARED = {
    "sound": ("", [*EVERYWHERE, COMPILED]),
    "resumed": ("resume, once", EVERYWHERE),
    "evaluated": ("eval", [FSDP]),
    "wrong-once": ("double, once", EVERYWHERE),
    "last-shard": ("last shard", [FSDP]),
    "skipped-once": ("skip, once", [PLAIN]),
    "momentum-lost": ("resume, once, forget momentum", [PLAIN, FSDP]),
    "never-loaded": ("resume, once, forget all", [PLAIN]),
    "uncompiled": ("uncompiled", [COMPILED]),
}

CASE = Case(
    "steps",
    "",
    report="",
    reference=train,
    variants=[
        *(failure(name, "", partial(train, how=how), at, [fails]) for name, (how, at, fails) in DECLARED.items()),
        *(control(name, "", partial(train, how=how), at) for name, (how, at) in UNDECLARED.items()),
        control("fewer-steps", "", partial(train, count=2), [PLAIN]),
    ],
)
