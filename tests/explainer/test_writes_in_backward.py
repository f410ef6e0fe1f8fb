"""A backward is watched for writes only where Python may run in it."""

import pytest
import torch
from torch.utils.hooks import RemovableHandle

import repros
from repros.watch import start
from tests.explainer.marks import assert_marked, leaf


@pytest.fixture(autouse=True)
def hooks(monkeypatch):
    """As in a process that has registered none yet."""
    hooks = start.session().dispatch.gradient_hooks
    monkeypatch.setattr(hooks, "_handles_seen", RemovableHandle.next_id)
    hooks.may_exist = False
    yield hooks
    hooks.may_exist = True


class Calls(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.function()
        return gradient, None


def by_tensor_hook(y, write):
    y.register_hook(write)
    return y


def by_node_hook(y, write):
    (z := y * 1).grad_fn.register_hook(write)
    return z


def by_accumulation_hook(y, write):
    (other := leaf(3)).register_post_accumulate_grad_hook(write)
    return y + other


def by_unpack_hook(y, write):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: write() or saved):
        return y.cos()


@pytest.mark.parametrize("how", [by_tensor_hook, by_node_hook, by_accumulation_hook, by_unpack_hook, Calls.apply])
def test_a_write_by_python_in_backward_is_named(how):
    factor = torch.ones(3)

    def write(*_):
        factor.data.add_(1)  # WRITE

    with repros.explain(quiet=True) as explanation:
        how(leaf(3) * factor, write).sum().backward()  # SAVED
    assert_marked(explanation.findings, silent=True)


def test_so_is_one_by_a_hook_that_is_older_than_the_block():
    factor, other = torch.ones(3), leaf(3)
    other.register_hook(lambda _: (factor.data.add_(1), None)[1])  # WRITE
    with repros.explain(quiet=True) as explanation:
        (leaf(3) * factor + other).sum().backward()  # SAVED
    assert_marked(explanation.findings, silent=True)


def test_our_own_hooks_and_forward_hooks_do_not_count(hooks):
    for _ in range(2):  # on this thread, since tests.host.device_thread has a hook of its own
        with repros.explain(quiet=True), torch.autograd.set_multithreading_enabled(False):
            (model := torch.nn.Linear(2, 2)).register_forward_hook(lambda *_: None)
            model(torch.ones(2)).sum().backward()
    assert not hooks.may_exist
