"""A loss that has lost its history."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from repros.compat import torch_since
from tests.explainer.advice.rows import X, advised, descend, flat, gradient, learn, linear
from tests.explainer.marks import Descent


@advised("no-gradient", flag="Pass use_reentrant=False", marked="call requires_grad_() on its floating-point input")
@gradient
def checkpoint_of_plain_data(layer, how):
    return checkpoint(layer, X.clone().requires_grad_(how == "marked"), use_reentrant=how != "flag").sin().sum()


@advised(
    "no-gradient",
    marks=pytest.mark.skipif(torch_since("2.11"), reason="torch 2.11 fixes it"),
    clear="Call torch.clear_autocast_cache() after this block",
    uncached="pass cache_enabled=False",
)
def target_in_the_same_autocast(how):
    layer, x = nn.Linear(3, 3), X.float()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=how != "uncached"):
        with torch.set_grad_enabled(how == "reference"):
            target = layer(-x).detach()
        if how == "clear":
            torch.clear_autocast_cache()
        F.mse_loss(layer(x), target).backward()
    return layer.weight.grad


@advised(
    "no-gradient",
    itself="use the tensor itself, and do not wrap it in Parameter or Variable",
    harmful={"marked": "Setting requires_grad on the loss would only silence the error"},
)
@gradient
def wrapped_again(layer, how):
    loss = (layer(X) if how == "itself" else nn.Parameter(layer(X), requires_grad=False)).sin().sum()
    return loss.requires_grad_() if how == "marked" else loss


@advised("no-gradient", stack="keep the values as tensors: join them with torch.stack")
@gradient
def losses_in_a_list(layer, how):
    losses = [layer(x).square().sum() for x in X]
    return (torch.stack(losses) if how == "stack" else X.new_tensor([each.item() for each in losses])).mean()


@advised("no-gradient", graph="pass create_graph=True")
@gradient
def gradient_penalty(layer, how):
    with torch.enable_grad():
        x = X.clone().requires_grad_()
        return torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=how == "graph")[0].square().sum()


@advised("no-gradient", scores="use the scores themselves", soft="a soft form such as softmax or sigmoid")
@gradient
def loss_of_the_argmax(layer, how):
    scores, labels = layer(X), torch.tensor([0, 1, 2, 0])
    if how == "fault":
        return F.mse_loss(scores.argmax(1).double(), labels.double())
    return F.cross_entropy(scores, labels) if how == "scores" else -scores.softmax(1)[range(4), labels].log().mean()


@advised("no-gradient", other="use an operator that has a derivative")
@gradient
def operator_without_a_derivative(layer, how):
    hidden = layer(X)
    nearness = (hidden.view(-1, 1) - X.new_tensor([-0.5, 0.5])).square().neg().exp()
    return (hidden.histc(2, -1, 1) if how == "fault" else nearness.sum(0)).square().sum()


@advised("no-gradient", unfrozen="Check that the parameters to train have requires_grad set")
@gradient
def all_frozen(layer, how):
    return layer.requires_grad_(how == "unfrozen")(X).sin().sum()


@advised("no-gradient", through="pass the gradient straight through, as in `x + (x.round() - x).detach()`")
def rounded(how):
    layer = linear()
    optimizer = Descent(layer.parameters())
    for _ in range(3):
        x = layer(X)
        if how == "reference":  # the slope of the square, at the rounded values
            descend((2 * x.round().detach() * x).sum(), layer)
        else:
            learn(optimizer, (x + (x.round() - x).detach() if how == "through" else x.round()).square().sum())
    return flat(layer)


def with_a_penalty(how, is_wanted):
    layer = linear()
    optimizer = Descent(layer.parameters())
    for _ in range(3):
        penalty = layer.weight.abs().sum()
        loss = layer(X).square().mean() + (penalty.detach() if how == "fault" else penalty if is_wanted else 0)
        descend(loss, layer) if how == "reference" else learn(optimizer, loss)
    return flat(layer)


@advised("no-gradient", itself="use the tensor itself, not a detached one")
def detached_penalty(how):
    return with_a_penalty(how, is_wanted=True)


@advised("no-gradient", out="If the term is only to be logged, keep it out of the loss")
def logged_term(how):
    return with_a_penalty(how, is_wanted=False)
