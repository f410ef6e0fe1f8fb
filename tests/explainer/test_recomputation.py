"""Whichever way a checkpoint comes by a tensor, a write before its recomputation is named if it changes a gradient."""

import contextlib
import functools

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

import repros
from tests.explainer.marks import assert_marked, assert_quiet, leaf, watch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.cached = nn.Parameter(torch.randn(4, 4)), None

    def made_on_first_use(self):
        if self.cached is None:
            self.cached = self.weight.detach() * 2
        return self.cached


READS = {
    "whole": lambda block: block.weight,
    "row": lambda block: block.weight[0],
    "chunk": lambda block: block.weight.chunk(4)[1],
    "detached": lambda block: block.weight.detach(),
    "data": lambda block: block.weight.data,
    "flattened": lambda block: block.weight.t().reshape(-1)[:4],  # SAVED
    "cached": Block.made_on_first_use,
}
# The last operator saves its input, its output, or a tensor that it does not return.
ENDS = {"sin": torch.sin, "tanh": torch.tanh, "max": lambda x: x.max(1).values, "silu_": nn.SiLU(inplace=True)}
WRITES = {
    "in place": lambda tensor, values: tensor.data.copy_(values),  # WRITE
    "assigned": lambda tensor, values: setattr(tensor, "data", values),  # WRITE
    "set_": lambda tensor, values: tensor.set_(values),  # WRITE
}


def gradient(read, end, write, reentrant, factor):
    block, x = Block(), leaf(4, 4)
    loss = checkpoint(lambda x: end(x + read(block)), x, use_reentrant=reentrant).sum()  # SAVED
    written = block.weight if block.cached is None else block.cached
    with torch.no_grad():
        write(written, written * factor)
    loss.backward()
    return x.grad


@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_a_write_is_named_if_it_changes_the_values(read, write, reentrant):
    for end in ENDS.values():
        run = functools.partial(gradient, READS[read], end, WRITES[write], reentrant)
        with repros.explain(quiet=True) as unchanged:
            right = run(1)
        with repros.explain(quiet=True) as changed:
            assert not torch.equal(run(-3), right)
        assert (unchanged.findings, unchanged.complete) == ([], True)
        assert_marked(changed.findings, silent=True)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("last", [nn.LayerNorm(4), nn.GroupNorm(2, 4)], ids=["layer", "group"])
def test_of_a_last_norm_only_the_weight_reaches_a_gradient(last, reentrant):
    def program(written):
        loss = checkpoint(last, leaf(3, 4).sin(), use_reentrant=reentrant).sin().sum()  # SAVED
        written.data.add_(1)  # WRITE
        loss.backward()

    assert_quiet(watch(program, last.bias))
    assert_marked(watch(program, last.weight).findings, silent=True)


@pytest.mark.parametrize("reentrant", [True, False])
def test_of_a_losss_weights_only_those_of_its_targets_do(reentrant):
    def program(at):
        weight, target = torch.ones(4), torch.tensor([0, 1, 1])
        loss = checkpoint(nn.NLLLoss(weight), leaf(3, 4), target, use_reentrant=reentrant)  # SAVED
        weight.data[at] = 5  # WRITE
        loss.backward()

    assert_quiet(watch(program, 3))
    assert_marked(watch(program, 0).findings, silent=True)


def test_a_lazy_layer(explained):
    def program():
        layer = nn.LazyLinear(4)
        loss = checkpoint(layer, leaf(4, 4), use_reentrant=False).sum()  # SAVED
        layer.weight.data.add_(1)  # WRITE
        loss.backward()

    assert_marked(explained(program)[0], silent=True)


@pytest.mark.skipif(not hasattr(torch.utils.checkpoint, "CheckpointPolicy"), reason="it needs selective checkpoints")
def test_what_a_selective_checkpoint_has_cached(explained):
    seen = []

    def block(x):
        hidden = x @ x
        seen.append(hidden.detach())
        return hidden.sin()

    def program():
        keep = functools.partial(
            torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
        )
        loss = checkpoint(block, leaf(4, 4), use_reentrant=False, context_fn=keep).sum()  # SAVED
        seen[0].data.zero_()  # WRITE
        loss.backward()

    assert_marked(explained(program)[0], silent=True)


def test_a_reentrant_checkpoint_that_writes_to_its_input_does_so_twice(explained):
    def block(x, image):
        image /= 2  # WRITE
        return x * image  # SAVED

    findings, _ = explained(lambda: checkpoint(block, leaf(4), torch.ones(4), use_reentrant=True).sum().backward())
    assert_marked(findings, silent=True)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_write_through_a_pointer(reentrant, explained):
    pytest.importorskip("numpy")

    def program():
        layer = nn.Linear(4, 4)
        loss = checkpoint(layer, leaf(3, 4), use_reentrant=reentrant).sum()
        layer.weight.detach().numpy()[:] *= 2
        loss.backward()

    (finding,), _ = explained(program)
    assert (finding["name"], finding["write"]) == ("Linear.weight", None)


@pytest.mark.parametrize("is_written", [True, False])
def test_a_sparse_tensor_that_is_written_earns_no_all_clear(is_written):
    adjacency = torch.eye(4).to_sparse()
    with repros.explain(quiet=True) as explanation:
        loss = checkpoint(lambda x: torch.sparse.mm(adjacency, x), leaf(4, 4), use_reentrant=False).sum()
        if is_written:
            adjacency.mul_(2)
        loss.backward()
    assert (explanation.complete, explanation.findings) == (not is_written, [])


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_job_may_skip_a_batch_whose_checkpoint_raised(reentrant):
    def fails(x):
        raise MemoryError

    x = leaf(1)
    with repros.explain(quiet=True) as explanation:
        with contextlib.suppress(MemoryError):
            checkpoint(fails, x, use_reentrant=reentrant)
        x.sin().backward()
    assert torch.equal(x.grad, x.cos())
    assert explanation.complete
