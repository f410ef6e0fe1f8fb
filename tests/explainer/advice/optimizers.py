"""Optimizers and scalers."""

import torch
from torch import nn

from tests.explainer.advice.rows import X, advised, flat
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
