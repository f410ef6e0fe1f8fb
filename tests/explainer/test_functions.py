"""A Function of the job's own: a changed tensor is a fault only if its backward makes use of the change."""

import ctypes

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tests.explainer.marks import assert_quiet, assert_told, fit, leaf, watch


def function(keep, backward):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            keep(ctx, other)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad), None

    return Own.apply


def run(apply, has_history=True, steps=2):
    weight = leaf(4)

    def loss(_):
        other = weight * 1 if has_history else torch.linspace(-1, 2, 4)
        y = apply(weight, other)  # SAVED
        other.data.mul_(1.5)  # WRITE
        return y.sin().sum()

    fit([weight], loss, steps)


# How it is kept, and how it is got back.
KEPT = {
    "saved": (lambda ctx, x: ctx.save_for_backward(x), lambda ctx: ctx.saved_tensors[0]),
    "attribute": (lambda ctx, x: setattr(ctx, "x", x), lambda ctx: ctx.x),  # SAVED
    "nested": (lambda ctx, x: setattr(ctx, "x", {"a": [(1, x)]}), lambda ctx: ctx.x["a"][0][1]),  # SAVED
    "appended": (lambda ctx, x: (setattr(ctx, "x", []), ctx.x.append(x)), lambda ctx: ctx.x[-1]),  # SAVED
}
MAIN_GRAD = torch.zeros(4)
HARMFUL = {
    "a factor": lambda grad, x: grad * x.cos(),
    "in place": lambda grad, x: grad.clone().mul_(x),
    "a view": lambda grad, x: grad * x[2],
    "itself": lambda grad, x: x.detach(),
    "a number": lambda grad, x: grad * x.max().item(),
    "a list": lambda grad, x: grad * x.tolist()[0],
    "a branch": lambda grad, x: grad if x.max() > 2.5 else -grad,
    "its address": lambda grad, x: grad * ctypes.c_float.from_address(x.data_ptr()).value,
    "a gradient kept outside": lambda grad, x: (MAIN_GRAD.add_(grad * x.detach()), grad)[1],
}
HARMLESS = {
    "unused": lambda grad, x: grad,
    "a clone of the gradient": lambda grad, x: grad.clone(),
    "its shape": lambda grad, x: torch.empty_like(x).copy_(grad.view(x.shape)) + torch.zeros_like(x),
    "its sign": lambda grad, x: grad.clone().masked_fill_(x < 0, 0),
    "a result that is dropped": lambda grad, x: (x.exp(), grad)[1],
}


def using(kept, use):
    keep, get = KEPT[kept]
    return function(keep, lambda ctx, grad: use(grad, get(ctx)))


@pytest.mark.parametrize("kept", KEPT)
def test_a_change_that_reaches_a_gradient_is_named(kept):
    for name, use in HARMFUL.items():
        finding = assert_told(watch(run, using(kept, use)), "overwritten", "write", "saved")
        assert ("`ctx.x`" in (finding["cause"] or "")) == (kept != "saved"), name


@pytest.mark.parametrize("kept", ["saved", "attribute"])
@pytest.mark.parametrize("use", HARMLESS)
def test_one_that_does_not_is_no_fault(kept, use):
    assert_quiet(watch(run, using(kept, HARMLESS[use])))


def test_an_attribute_with_no_history_may_be_updated_on_purpose():
    assert_told(watch(run, using("attribute", HARMFUL["a factor"]), False), "overwritten", "write", warning=True)
    assert_told(watch(run, using("saved", HARMFUL["a factor"]), False), "overwritten", "write")


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone])
def test_a_kernel_out_of_view_may_have_read_it(allocate):
    def extension(grad, x):
        out = allocate(grad)
        ctypes.memset(out.untyped_storage().data_ptr(), 1, 16)
        return out

    warning = assert_told(watch(run, using("saved", extension)), "overwritten", "write", "saved", warning=True)
    assert "cannot see" in warning["cause"]


def test_a_backward_of_its_own_counts_as_a_use():
    def again(grad, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, grad)[0]

    assert_told(watch(run, using("attribute", again)), "overwritten", "write", "saved")


@pytest.mark.parametrize("use", ["a factor", "unused"])
@pytest.mark.parametrize("way", ["hooks", "reentrant", "non-reentrant"])
def test_under_hooks_and_checkpoints(way, use):
    own = using("saved", (HARMFUL | HARMLESS)[use])

    def apply(x, other):
        other = other.detach()
        if way == "hooks":
            with saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.clone):
                return own(x, other)
        return checkpoint(lambda x: own(x, other + 1), x, use_reentrant=way == "reentrant")

    explanation = watch(run, apply)
    assert_quiet(explanation) if use == "unused" else assert_told(explanation, "overwritten", "write")


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.result = output.detach()  # SAVED

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.result


def test_an_output_that_setup_context_keeps():
    def program():
        y = Exp.apply(leaf(3))
        y += 1  # WRITE
        y.sum().backward()

    assert_told(watch(program), "overwritten", "write", "saved")


def test_what_the_forward_fills_or_the_backward_consumes_is_no_fault():
    def keep(ctx, other):
        ctx.x, ctx.total = torch.empty(4), MAIN_GRAD
        ctx.x.copy_(other)

    def backward(ctx, grad):
        ctx.total.add_(grad)
        return ctx.x.mul_(grad)

    own = function(keep, backward)
    assert_quiet(watch(run, lambda x, other: own(own(x, other), other)))


def test_a_forward_that_the_compiler_enters_after_a_graph_break_compiles_as_it_would():
    def keep(ctx, other):
        torch._dynamo.graph_break()
        ctx.x = other.sin()
        ctx.x = ctx.x.cos()

    def graphs_of():
        torch._dynamo.reset()
        graphs, own = [], function(keep, lambda ctx, grad: grad * ctx.x)
        run(torch.compile(lambda *inputs: own(*inputs), backend=lambda graph, _: graphs.append(graph) or graph))
        return [len(each.graph.nodes) for each in graphs]

    plain, watched = graphs_of(), []
    explanation = watch(lambda: watched.extend(graphs_of()))
    assert (watched, explanation.failure, explanation.findings) == (plain, None, [])
