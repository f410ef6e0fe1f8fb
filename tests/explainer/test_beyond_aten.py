"""Wrapper subclasses, functional collectives, Triton kernels and higher-order operators."""

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import repros
from repros.compat import torch_since
from tests.explainer.marks import assert_marked, leaf

pytestmark = pytest.mark.slow


class Wrapped(torch.Tensor):
    """It does not say what it wraps, as a traceable subclass would."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        bare, bare_keywords = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        result = func(*bare, **bare_keywords)
        return args[0] if func._schema.is_mutable else tree_map_only(torch.Tensor, cls, result)


def doubled(x):
    hidden = x.sigmoid()  # SAVED
    hidden *= 2  # WRITE
    return hidden.sin()


def through_the_inner_tensor(x):
    hidden = x.sigmoid()  # SAVED
    hidden.inner.data.mul_(2)  # WRITE
    return hidden


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    ("forward", "silent"),
    [(doubled, False), (lambda x: checkpoint(doubled, x, use_reentrant=False), True), (through_the_inner_tensor, True)],
    ids=["loud", "checkpoint", "inner"],
)
def test_a_wrapper_is_followed_to_its_inner_tensor(forward, silent, depth, explained):
    x = torch.ones(4)
    for _ in range(depth):
        x = Wrapped(x)
    findings, error = explained(lambda: forward(x.requires_grad_()).sum().backward())
    assert (error is None) == silent
    assert_marked(findings, silent)


def test_a_write_to_a_wrapper_that_changes_nothing_is_no_fault(explained):
    def program():
        hidden = Wrapped(torch.ones(4)).requires_grad_().sigmoid()
        hidden.data.mul_(1)
        hidden.sum().backward()

    assert explained(program) == ([], None)


REDUCED = """\
import os, torch, torch.distributed as dist
from torch.distributed import _functional_collectives

rank = int(os.fork() == 0)
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
collectives, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
other = torch.ones(3)
y = torch.ones(3, requires_grad=True) * other  # SAVED
collectives.wait_tensor(collectives.all_reduce_(other, "{reduction}", name))  # WRITE
y.sum().backward()
dist.barrier()
os.wait() if rank == 0 else os._exit(0)
"""


@pytest.mark.skipif(not torch_since("2.3"), reason="in-place functional collectives came with torch 2.3")
@pytest.mark.parametrize(("reduction", "changes"), [("sum", True), ("max", False)])
def test_a_functional_collective_is_a_fault_if_it_changes_a_saved_tensor(reduction, changes, explain_script):
    done = explain_script(REDUCED.format(reduction=reduction))
    assert done.json["complete"], done.stderr
    if changes:
        assert_marked(done.json["findings"], silent=True)
        assert done.json["findings"][0]["ranks"] == [0, 1]
        assert "all_reduce_" in done.json["findings"][0]["write"]["op"]
    else:
        assert (done.returncode, done.json["findings"]) == (0, [])


@pytest.mark.skipif(not torch_since("2.5"), reason="torch.cond has a backward from torch 2.5")
@pytest.mark.filterwarnings("ignore")
def test_a_higher_order_operator_runs_as_it_would():
    x = leaf(3)
    with repros.explain(quiet=True) as explanation:
        torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,)).sum().backward()
    assert torch.equal(x.grad, x.cos())
    assert explanation.findings == []


KERNELS = """\
import torch, triton, triton.language as tl

@triton.jit
def double(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, 2 * tl.load(source + at))

scores = torch.randn(8, requires_grad=True).sigmoid()  # SAVED
double[(1,)](scores, torch.empty(8), SIZE=8)
double[(1,)](scores, {target}, SIZE=8)  # WRITE
double[(1,)](scores, torch.empty(8), SIZE=8)
scores.sum().backward()
"""


@pytest.mark.parametrize("target", ["scores", "scores.clone()"])
def test_of_the_triton_kernels_that_took_a_tensor_the_one_that_stored_is_named(target, explain_script):
    pytest.importorskip("triton", minversion="3.2")  # older interpreters do not store as a GPU does
    done = explain_script(KERNELS.format(target=target), TRITON_INTERPRET="1")
    assert done.json["complete"], done.stderr
    if target == "scores":
        assert_marked(done.json["findings"], silent=True)
        assert done.json["findings"][0]["write"]["op"] == "Triton kernel double"
    else:
        assert (done.returncode, done.json["findings"]) == (0, [])
