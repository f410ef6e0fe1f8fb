"""Checkpoints and saved-tensor hooks."""

import math
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.explainer.advice.rows import X, advised, gradient, linear


@advised(
    "hidden-checkpoint-input",
    direct="Pass the tensor as a direct argument, and split or unpack it inside the function",
    flag="use use_reentrant=False",
)
@gradient
def modulation_in_a_tuple(layer, how):
    def block(x, both):
        shift, scale = both.chunk(2) if how == "direct" else both
        return (x * scale + shift).sin()

    both, x = layer(X).tanh(), layer(X[:2])
    for _ in range(2):
        x = checkpoint(block, x, both if how == "direct" else both.chunk(2), use_reentrant=how != "flag")
    return x.sum()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, lookup):
        ctx.save_for_backward(x)
        ctx.factor, ctx.lookup = x.factor, lookup
        return x.square() * x.factor

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * x * grad * ctx.lookup(ctx, x), None


class Carrier(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, factor):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner, wrapper.factor = inner, factor
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(each.inner if isinstance(each, cls) else each for each in args), **(kwargs or {}))
        return cls(result, args[0].factor) if func is torch.ops.aten.detach.default else result


def with_a_factor(layer):
    hidden = layer(X)
    hidden.factor = 3
    return hidden


@advised(
    "attribute-lost",
    ctx="Keep the value on ctx in forward",
    table="have the unpack hook record it in a table that backward reads and empties",
    wrapper="unpack to a __torch_dispatch__ wrapper subclass",
)
@gradient
def attribute_under_hooks(layer, how):
    def unpack(x):
        table[x.data_ptr()] = x.factor
        return Carrier(x.detach(), x.factor) if how == "wrapper" else x

    table, hidden = {}, with_a_factor(layer)
    lookups = {"ctx": lambda ctx, _: ctx.factor, "table": lambda _, x: table.pop(x.data_ptr())}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
        return Scaled.apply(hidden, lookups.get(how, lambda _, x: getattr(x, "factor", 1))).sum()


@advised("attribute-lost", ctx="Keep the value on ctx in forward, and read it from there")
@gradient
def attribute_in_a_checkpoint(layer, how):
    def lookup(ctx, x):
        return getattr(ctx if how == "ctx" else x, "factor", 1)

    return checkpoint(lambda: Scaled.apply(with_a_factor(layer), lookup), use_reentrant=False).sum()


@advised("attribute-lost", argument="Pass the value as an argument of its own", flag="use use_reentrant=False")
@gradient
def attribute_of_an_argument(layer, how):
    def block(x, factor):
        return x.square() * (factor or getattr(x, "factor", 1))

    hidden = with_a_factor(layer)
    return checkpoint(block, hidden, hidden.factor if how == "argument" else None, use_reentrant=how != "flag").sum()


@advised("recompute-differs", argument="Pass the values that it depends on as arguments")
@gradient
def setting_changed_before_backward(layer, how):
    def block(x, given):
        return (x * (given or layer.temperature)).sin()

    layer.temperature = 2
    loss = checkpoint(block, layer(X), layer.temperature if how == "argument" else None, use_reentrant=False).sum()
    layer.temperature = 5
    return loss


@advised(
    "recompute-differs",
    pure="let it change nothing outside itself, such as a cache",
    harmful={"unchecked": 'determinism_check="none"', "reentrant": "use_reentrant=True would only hide the error"},
)
@gradient
def cache_that_grows(layer, how):
    def attend(x):
        keys = [*cache] if how == "pure" else cache
        keys.append(x)
        return (x @ torch.cat(keys).T).softmax(1) @ torch.cat(keys)

    cache, options = [], {"determinism_check": "none"} if how == "unchecked" else {}
    return checkpoint(attend, layer(X), use_reentrant=how == "reentrant", **options).square().sum()


@advised(
    "recompute-differs",
    outside="Draw outside the checkpoint and pass the result in",
    preserved="draw from the default generator with preserve_rng_state on",
)
@gradient
def dropout_drawn_again(layer, how):
    def block(x, noise):
        return (x * (torch.rand_like(x) if noise is None else noise)).sin()

    noise = torch.rand_like(X) if how == "outside" else None
    return checkpoint(block, layer(X), noise, use_reentrant=False, preserve_rng_state=how == "preserved").sum()


@advised(
    "recompute-differs",
    outside="Keep the layer out of the checkpoint",
    momentum="a momentum of 1 - sqrt(1 - momentum) makes two updates into one",
    harmful={"eval": "Recomputing in eval mode would give wrong gradients"},
)
def batch_norm_in_a_checkpoint(how):
    layer, norm = linear(), nn.BatchNorm1d(3, momentum=1 - math.sqrt(0.9) if how == "momentum" else 0.1).double()
    run = (lambda block, x: block(x)) if how == "reference" else partial(checkpoint, use_reentrant=True)
    hidden = run(torch.sin, norm(layer(X))) if how == "outside" else run(lambda x: norm(x).sin(), layer(X))
    norm.train(how != "eval")
    hidden.exp().sum().backward()
    return torch.cat([layer.weight.grad.flatten(), norm.running_mean, norm.running_var])
