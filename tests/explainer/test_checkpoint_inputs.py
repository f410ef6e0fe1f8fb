from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import repros

reentrant = partial(checkpoint, use_reentrant=True)


@dataclass
class Conditioning:
    scale: torch.Tensor


class Holder(torch.nn.Module):
    def forward(self, x):
        return x * self.scale


def through_attribute(x, scale):
    holder = Holder()
    holder.scale = scale
    return reentrant(holder, x)


WAYS = {
    "a tuple": lambda x, scale: reentrant(lambda x, held: x * held[0], x, (scale,)),
    "a list": lambda x, scale: reentrant(lambda x, held: x * held[0][0], x, [(scale,)]),
    "a dict": lambda x, scale: reentrant(lambda x, held: x * held["scale"], x, {"scale": scale}),
    "a partial": lambda x, scale: reentrant(partial(torch.mul, scale), x),
    "a partial's keyword": lambda x, scale: reentrant(partial(torch.mul, other=scale), x),
    "a closure": lambda x, scale: reentrant(lambda x: x * scale[None], x),
    "a default argument": lambda x, scale: reentrant(lambda x, scale=scale: x * scale, x),
    "a dataclass": lambda x, scale: reentrant(lambda x, held: x * held.scale, x, Conditioning(scale)),
    "an attribute or a global": through_attribute,
}


def train(block, depth=2, make=torch.exp):
    x, scale = torch.ones(3, requires_grad=True), make(torch.ones(3, requires_grad=True))
    for _ in range(depth):
        x = block(x, scale)
    x.sum().backward()


@pytest.mark.parametrize("way", WAYS)
def test_a_hidden_input_is_named(way, explained):
    (finding,), error = explained(lambda: train(WAYS[way]))
    assert "a second time" in str(error)
    assert (finding["kind"], finding["through"], finding["silent"]) == ("hidden-checkpoint-input", way, False)
    assert "reentrant(" in finding["checkpoint"]["source"]


def test_a_direct_argument_may_be_hidden_as_well(explained):
    (finding,), _ = explained(lambda: train(lambda _, scale: through_attribute(scale, scale), depth=1))
    assert finding["through"] == "an attribute or a global"


def test_it_says_that_it_cannot_see_into_a_hand_made_checkpoint():
    class HandMade(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.function, ctx.x = function, x.detach().requires_grad_()
            return function(x)

        @staticmethod
        def backward(ctx, grad):
            torch.enable_grad()(ctx.function)(ctx.x).backward(grad)
            return None, ctx.x.grad

    with repros.explain(quiet=True) as explanation, pytest.raises(RuntimeError, match="a second time"):
        train(lambda x, scale: HandMade.apply(scale.mul, x))
    assert explanation.findings == []
    assert "HandMadeBackward runs a backward of its own" in explanation.notes[0]


def test_the_outer_backward_may_be_the_second_run(explained):
    (finding,), _ = explained(lambda: train(lambda x, scale: WAYS["a tuple"](x, scale) + scale, depth=1))
    assert finding["kind"] == "hidden-checkpoint-input"


@pytest.mark.parametrize(
    "program",
    [
        partial(train, WAYS["a tuple"], depth=1),
        partial(train, WAYS["a tuple"], make=torch.Tensor.detach),
        partial(train, WAYS["a tuple"], make=torch.clone),
        partial(train, lambda x, scale: reentrant(torch.mul, x, scale)),
    ],
    ids=["used once", "no history", "a graph with nothing to free", "a direct argument"],
)
def test_a_harmless_input_is_no_fault(program, explained):
    assert explained(program) == ([], None)


def test_an_ordinary_second_backward_is_not_blamed_on_a_checkpoint(explained):
    def program():
        x = torch.ones(3, requires_grad=True)
        loss = WAYS["a tuple"](x, x.exp()).sum()
        loss.backward()
        loss.backward()

    findings, error = explained(program)
    assert [each["kind"] for each in findings] == ["graph-reused"]
    assert "a second time" in str(error)


def tagged():
    x = torch.ones(3, requires_grad=True) * 2
    x.length = 3
    return x


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.save_for_backward(x)
        ctx.wanted = name
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * getattr(ctx.saved_tensors[0], ctx.wanted, 1), None


def under_hooks(name):
    with saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        return Scale.apply(tagged(), name)


def tagged_after_the_save():
    x = torch.ones(3, requires_grad=True)
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda saved: saved):
        y = Scale.apply(x, "length")
    x.length = 3
    return y


@pytest.mark.parametrize(
    ("forward", "silent"),
    [
        (lambda: reentrant(lambda x: x / x.length, tagged()), False),
        (lambda: reentrant(lambda x: x * hasattr(x, "length"), tagged()), True),
        (lambda: under_hooks("length"), True),
        (tagged_after_the_save, True),
        (lambda: checkpoint(lambda _: Scale.apply(tagged(), "length"), torch.ones(1), use_reentrant=False), True),
    ],
    ids=["reentrant", "reentrant hasattr", "hooks", "set after the save", "non-reentrant"],
)
def test_a_lost_attribute_is_named(forward, silent, explained):
    (finding,), error = explained(lambda: forward().sum().backward())
    assert (finding["kind"], finding["attribute"], finding["silent"]) == ("attribute-lost", "length", silent)
    assert (error is None) if silent else (str(error) == "'Tensor' object has no attribute 'length'")
    assert not hasattr(torch.Tensor, "length")


class LooksInVars(Scale):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.wanted(vars(ctx.saved_tensors[0])), None


@pytest.mark.parametrize(
    "look", [lambda own: own.get("length", 1), lambda own: "length" in own, lambda own: own["length"]]
)
def test_so_is_one_that_is_looked_for_in_vars(look, explained):
    def hooked():
        with saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            LooksInVars.apply(tagged(), look).sum().backward()

    for program in (hooked, lambda: reentrant(lambda x: x * look(vars(x)), tagged()).sum().backward()):
        (finding,), error = explained(program)
        assert (finding["kind"], finding["attribute"], finding["silent"]) == ("attribute-lost", "length", error is None)
        assert error is None or repr(error) == "KeyError('length')"


@pytest.mark.parametrize(
    "forward",
    [
        lambda: under_hooks("never_set"),
        lambda: reentrant(torch.sin, tagged()),
        lambda: reentrant(lambda x: x * hasattr(x + 1, "length"), tagged()),
        lambda: checkpoint(lambda x: (x / x.length).sin(), tagged(), use_reentrant=False),
        lambda: Scale.apply(tagged(), "length"),
    ],
    ids=["never set", "never read", "another tensor", "non-reentrant input", "no hooks"],
)
def test_other_lookups_are_no_fault(forward, explained):
    assert explained(lambda: forward().sum().backward()) == ([], None)
