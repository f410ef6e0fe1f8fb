"""Optimizers and scalers."""

import torch
from torch import nn

from tests.explainer.advice.rows import X, advised, descend, flat, learn, linear
from tests.explainer.marks import Descent, needs_scaler


@advised(
    "scaled-gradients",
    marks=needs_scaler,
    once="Clip once, after the step's last backward, and call scaler.unscale_(optimizer) just before that",
    harmful={"each_time": ""},
)
def clipped_while_accumulating(how):
    layer, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu", enabled=how != "reference")
    optimizer = Descent(layer.parameters())
    for at, x in enumerate(X.float()):
        scaler.scale(layer(x).exp().sum()).backward()
        if how in ("fault", "each_time") or at == 3:
            if how != "fault":
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    scaler.step(optimizer)
    return flat(layer)


def fitted(how, model, optimizer):
    for _ in range(3):
        loss = model(X).square().mean()
        descend(loss, model[-1]) if how == "reference" else learn(optimizer, loss)
    return flat(model)


@advised(
    "not-optimized",
    later="Build the optimizer once the model has its final parameters",
    added="give it the new ones with add_param_group",
)
def new_head(how):
    model = nn.Sequential(linear().requires_grad_(False), linear())
    optimizer, model[1] = Descent(model.parameters()), linear(3, 2)
    if how == "added":
        optimizer.add_param_group({"params": model[1].parameters()})
    return fitted(how, model, Descent(model.parameters()) if how == "later" else optimizer)


@advised("no-gradient", trainable="Build it from the parameters that are to train")
def optimizer_of_the_frozen_part(how):
    model = nn.Sequential(linear().requires_grad_(False), linear())
    return fitted(how, model, Descent(model[how != "fault"].parameters()))


@advised("no-gradient", own="Check that it was built from the model that runs")
def optimizer_of_another_model(how):
    model, other = nn.Sequential(linear()), nn.Embedding(2, 2)
    return fitted(how, model, Descent((other if how == "fault" else model).parameters()))
