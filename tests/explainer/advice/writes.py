"""Writes over a saved tensor."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.explainer.advice.rows import X, advised, gradient, linear


@advised(
    "overwritten",
    clone="Have that forward compute with a clone of the parameter",
    later="Move the change after backward only if it does not use .grad, and nothing reads the parameter in between",
)
def clipped_weights(how):
    first, second = linear(), linear()
    clip = torch.no_grad()(lambda: second.weight.clamp_(-0.1, 0.1))
    loss = F.linear(first(X), second.weight.clone() if how == "clone" else second.weight).sum()
    if how == "reference":
        return second.weight.sum(0).detach().outer(X.sum(0))
    if how != "later":
        clip()
    loss.backward()
    clip()
    return first.weight.grad


@advised("overwritten", clone="Compute with a clone of the buffer", later="if nothing reads it in between, update it")
@gradient
def queue_of_keys(layer, how):
    layer.register_buffer("queue", X.T.clone())
    loss = (layer(X) @ (layer.queue.clone() if how == "clone" else layer.queue)).logsumexp(1).sum()
    if how == "later":
        loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(layer.queue.zero_))
    else:
        layer.queue.zero_()
    return loss


@advised(
    "overwritten",
    clone="Have the earlier forward use a clone of the statistics",
    early="run its backward ahead of this forward, and still after zero_grad",
)
@gradient
def statistics_read_and_then_updated(layer, how):
    norm = nn.BatchNorm1d(3, affine=False, dtype=torch.float64)
    statistics = [each.clone() if how == "clone" else each for each in (norm.running_mean, norm.running_var)]
    first = F.batch_norm(layer(X), *statistics).square().sum()
    if how == "early":
        first.backward()
    return norm(layer(X)).exp().sum() + (0 if how == "early" else first)


@advised(
    "overwritten",
    result="Pass inplace=False, and give the layer's result to any later line that relied on the write",
    harmful={"flag_alone": ""},
)
@gradient
def skip_connection_after_an_activation(layer, how):
    skip = layer(X).tanh()
    activated = F.relu(skip, inplace=how in ("fault", "reference"))
    return (activated.square() + (activated if how == "result" else skip)).sum()


@advised(
    "overwritten",
    new="Write out of place (x = x + y, not x += y), and give the new tensor to all that relied on the write",
    clone="If it has to be in place, give the line that saves a clone",
)
@gradient
def residual(layer, how):
    hidden = layer(X)
    branch = (hidden.clone() if how == "clone" else hidden).sin()
    hidden = hidden + branch if how == "new" else hidden.add_(branch)
    return hidden.square().sum()


@advised("overwritten", new="Write out of place", clone="if it saved its own result, write to a clone of that")
@gradient
def residual_after_an_activation(layer, how):
    hidden = layer(X).tanh()
    return (hidden + X if how == "new" else (hidden.clone() if how == "clone" else hidden).add_(X)).square().sum()


@advised(
    "overwritten",
    clone="Give the line that saves a clone of the tensor",
    cat="Or build a new tensor (torch.cat, torch.where) in place of the write, and use it from then on",
)
@gradient
def slice_assigned(layer, how):
    tokens = layer(X)
    mixed = (tokens[1:].clone() if how == "clone" else tokens[1:3]).sin()[:2]
    if how == "cat":
        return torch.cat([tokens[:2], mixed]).square().sum()
    tokens[2:] = mixed
    return tokens.square().sum()


@advised("overwritten", clone="if it saved its own result, go on with a clone of that")
@gradient
def result_assigned(layer, how):
    gates = layer(X).sigmoid()
    gates = gates.clone() if how == "clone" else gates
    gates[0] = 0
    return gates.square().sum()


class Double(torch.autograd.Function):
    """As a Triton kernel's wrapper, which stores into its argument."""

    @staticmethod
    def forward(ctx, x, kernel):
        kernel(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None


def through_numpy(x):
    x.detach().numpy()[...] *= 2


@advised("overwritten", clone="go on with a clone of that")
@gradient
def raw_write(layer, how):
    gates = layer(X).sigmoid()
    return Double.apply(gates.clone() if how == "clone" else gates, through_numpy).sum()


@advised("overwritten", clone="Give the kernel a clone to write to, and use that from then on")
@gradient
def triton_kernel(layer, how):
    triton = pytest.importorskip("triton", minversion="3.2")  # older interpreters do not store as a GPU does
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setitem(globals(), "tl", triton.language)

        @triton.jit
        def double(x):
            at = x + tl.program_id(0)  # noqa: F821
            tl.store(at, 2 * tl.load(at))  # noqa: F821

        gates = layer(X).sigmoid()
        return Double.apply(gates.clone() if how == "clone" else gates, double[(12,)]).sum()
