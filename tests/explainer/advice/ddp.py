"""Under DDP. Each rank has half of the data, and a reference does the work of both."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from repros.compat import no_buffer_sync, torch_since
from tests.explainer.advice.rows import X, advised, flat, learn, linear
from tests.explainer.marks import Descent


def halves(how):
    return X.chunk(2) if how == "reference" else [X.chunk(2)[torch.distributed.get_rank()]]


def wrap(model, how, **options):
    return model if how == "reference" else DistributedDataParallel(model, **options)


class Shifted(nn.Module):
    """Each forward moves its buffer, by the rank's own data."""

    def __init__(self, how, norm):
        super().__init__()
        self.layer, self.norm, self.how = linear(), norm, how
        self.register_buffer("scale", X.new_ones(3))

    def forward(self, x):
        self.scale = self.scale + x.mean(0)
        return self.norm(self.layer(x) * (self.scale if self.how == "fault" else self.scale.clone())).sin().sum()


@advised(
    "overwritten",
    under="ranks",
    clone="Compute with a clone of the buffer",
    harmful={"no_sync": "Turning buffer sync off would let the ranks' buffers drift apart"},
)
def buffer_that_ddp_rewrites(how):
    model = Shifted(how, nn.Identity())
    if how == "reference":  # the second forward starts from rank 0's buffer
        starts = [(1, 1 + X[:2].mean(0))] * 2
        scaled = [model.layer(x) * (at + x.mean(0)) for x, both in zip(X.chunk(2), starts, strict=True) for at in both]
        return torch.autograd.grad(torch.cat(scaled).sin().sum() / 2, model.layer.weight)[0]
    ddp, (x,) = wrap(model, how, **(no_buffer_sync() if how == "no_sync" else {})), halves(how)
    (ddp(x) + ddp(x)).backward()
    return model.layer.weight.grad


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = linear(), nn.BatchNorm1d(3, dtype=torch.float64)
        self.register_buffer("shift", X.new_zeros(3))

    def forward(self, x):
        return (self.norm(self.layer(x)) + self.shift + self.layer(x)).sin().sum()


@advised(
    "overwritten",
    under="ranks",
    marks=pytest.mark.skipif(torch_since("2.12"), reason="from torch 2.12 it raises nothing, and does no harm"),
    no_sync="Turn buffer sync off (forward_sync_buffers=False, or broadcast_buffers=False where DDP lacks that). "
    "BatchNorm trains as before. If another buffer must be equal on all ranks, broadcast it yourself ahead of the "
    "first forward",
)
def batch_norm_called_twice(how):
    model, parts = Normalised(), halves(how)
    ddp = wrap(model, how, **(no_buffer_sync() if how == "no_sync" else {}))
    model.shift.copy_(parts[0][0])
    if how == "no_sync":
        torch.distributed.broadcast(model.shift, 0)
    (sum(ddp(x) + ddp(x * x) for x in parts) / len(parts)).backward()
    return model.layer.weight.grad


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.other = linear(), linear()

    def forward(self, x, use):
        return (self.always(x) + use(self.other, x.to(self.other.weight.dtype))).square().sum()


def used(layer, x):
    return layer(x)


def unused(layer, x):
    return 0


def cut_off(layer, x):
    return layer(x).detach()


def branches(how, uses=(used, used), change=lambda model: None):
    """DDP is built ahead of `change`, unless `how` is "before"."""
    model, parts = Branches(), halves(how)
    if how in ("before", "reference"):
        change(model)
    ddp = wrap(model, how, find_unused_parameters=how == "flag")
    if how not in ("before", "reference"):
        change(model)
    if how == "again":
        ddp = wrap(model, how)
    optimizer = Descent(model.parameters())
    for use in uses:
        learn(optimizer, sum(ddp(x, use) for x in parts) / len(parts))
    return flat(model)


def freeze(model):
    model.other.requires_grad_(False)


under_ddp = partial(advised, "no-gradient", under="ranks")


@under_ddp(flag="If they are used in some steps only, pass find_unused_parameters=True")
def layer_used_now_and_then(how):
    return branches(how, [unused, used])


@under_ddp(before="If they are never to train, freeze them before DDP is built")
def layer_never_used(how):
    return branches(how, [unused] * 2, freeze if how == "before" else lambda _: None)


@under_ddp(
    use="If they are to train in every step, make their output reach the loss",
    harmful={"flag": "the flag would only hide that they do not"},
)
def layer_forgotten(how):
    return branches(how, [used if how in ("use", "reference") else unused] * 2)


@under_ddp(before="call requires_grad_(False) on them before DDP is built")
def teacher_under_ddp(how):
    return branches(how, [cut_off] * 2, freeze if how == "before" else lambda _: None)


@under_ddp(whole="use the tensor itself", harmful={"flag": "would only silence DDP, and leave them untrained"})
def cut_under_ddp(how):
    return branches(how, [used if how in ("whole", "reference") else cut_off] * 2)


@under_ddp(
    before="Freeze them before DDP is built",
    again="build DDP again afterwards",
    flag="If they train in some steps only, pass find_unused_parameters=True",
)
def frozen_after_ddp(how):
    return branches(how, change=freeze)


@under_ddp(
    before="Convert the model before DDP is built", harmful={"flag": "find_unused_parameters=True does not help"}
)
def converted_after_ddp(how):
    return branches(how, change=lambda model: model.other.float())


@under_ddp(
    before="Change the model before DDP is built", harmful={"flag": "what took their place would not be averaged"}
)
def replaced_after_ddp(how):
    return branches(how, change=lambda model: setattr(model, "other", linear()))
