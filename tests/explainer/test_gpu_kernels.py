"""What CUDA's kernels do and the CPU's do not: leave outputs unfilled, sum in any order, and allocate from a pool."""

import contextlib
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from repros import compat
from repros.watch import values
from tests.explainer.marks import assert_marked, assert_quiet, assert_told, fit, leaf, watch

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
either_kind = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
needs_kernels = pytest.mark.skipif(not compat.torch_since("2.4"), reason="replaces operators that came with torch 2.4")
GARBAGE = itertools.count(1)


@contextlib.contextmanager
def kernels(**by_name):
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in by_name.items():
            library.impl(name, kernel, "CPU")
        yield


def unfilled(*shape, dtype=torch.int64):
    """Memory from `empty`, which here surely differs from one run to the next."""
    tensor = torch.empty(shape, dtype=dtype)
    tensor.numpy()[...] = next(GARBAGE) * 1000
    return tensor


def efficient_attention(query, key, value, *_, **__):
    out, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
    return out, sums, unfilled(), unfilled()


def its_backward(gradient, query, key, value, bias, out, sums, *_, **__):
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *backward(gradient, query, key, value, out, sums, 0.0, False), None


def attention(x):
    x = x.view(1, 1, 4, 4)
    return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0].view(4, 4)


class Extension(torch.autograd.Function):
    """As flash-attn's, which saves a random state that it fills only for dropout."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(unfilled(2))
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * len(ctx.saved_tensors)


@needs_kernels
@either_kind
@pytest.mark.parametrize("way", [attention, Extension.apply])
def test_what_a_kernel_saves_unfilled_is_not_compared(way, reentrant):
    layer = nn.Linear(4, 4)

    def block(x):
        if not hasattr(block, "table"):  # a harmless difference, which must not get the blame either
            block.table = torch.arange(4.0)
        return x + layer(way(layer(x + block.table)))

    replaced = {"_scaled_dot_product_efficient_attention": efficient_attention}
    with kernels(**replaced, _scaled_dot_product_efficient_attention_backward=its_backward):
        loss = lambda _: checkpoint(block, leaf(4, 4), use_reentrant=reentrant).sum()  # noqa: E731
        assert_quiet(watch(fit, layer.parameters(), loss))


def ctc(x, _):
    scores, targets = x.view(4, 1, 4).log_softmax(-1), torch.tensor([[1, 2, 3]])
    return functional.ctc_loss(scores, targets, (3,), (1,))


SIDE_OUTPUTS = {
    "an LSTM's workspace": lambda x, layers: layers["lstm"](x[:, None])[0],
    "CTC's table": ctc,
    "a bag's offsets": lambda x, _: functional.embedding_bag(torch.tensor([[0, 1]]), x, mode="sum"),
    "a norm's statistics in eval mode": lambda x, layers: layers["norm"](x),
}


@pytest.mark.parametrize("name", SIDE_OUTPUTS)
def test_the_cpus_own_side_outputs_are_sound_over_stale_memory(name):
    weight, layers = leaf(4, 4), {"lstm": nn.LSTM(4, 4), "norm": nn.BatchNorm1d(4).eval()}

    def block(x):
        stale = [torch.full((size,), next(GARBAGE) % 251, dtype=torch.uint8) for size in (4, 16, 64, 112, 1 << 15)]
        del stale
        return SIDE_OUTPUTS[name](x * weight, layers) + 1

    assert_quiet(watch(fit, [weight], lambda _: checkpoint(block, leaf(4, 4), use_reentrant=False).sum()))


class Masking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.save_for_backward(mask)
        return x * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


@pytest.mark.parametrize(
    "way",
    [
        lambda x: x + torch.native_dropout(x, 0.5, True)[0],  # DIFFERS
        lambda x: (x + torch.rand(8, 8) * 9).max(1).values,  # DIFFERS
        lambda x: Masking.apply(x, torch.empty_like(x).bernoulli_()),  # DIFFERS
    ],
    ids=["a mask", "indices", "memory that was then filled"],
)
def test_a_side_output_that_has_values_is_still_compared(way):
    def program():
        checkpoint(way, leaf(8, 8), use_reentrant=False, preserve_rng_state=False).sum().backward()

    assert_told(watch(program), "recompute-differs", "differs")


def test_what_follows_a_recomputations_early_stop_is_not_blamed():
    runs = iter([torch.ones(1), torch.zeros(1)])

    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(next(runs))  # it differs, and no operator reads it
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2 * len(ctx.saved_tensors)

    def program():
        checkpoint(lambda x: Opaque.apply(x) + 1, leaf(3), use_reentrant=False).sum().backward()

    assert watch(program).findings == []


def summing_in_any_order(seed):
    generator = torch.Generator().manual_seed(seed)

    def add_at(indices, terms, size):
        order = torch.randperm(len(indices), generator=generator)
        return torch.zeros(size, dtype=terms.dtype).index_add_(0, indices[order], terms[order])

    return add_at


def padded(x):
    hidden = x * 1
    out = functional.pad(hidden, (3, 3), mode="reflect")  # SAVED, though its backward reads only the shape
    hidden.data.add_(1)  # WRITE
    (out * torch.linspace(1, 7, out.shape[-1]).sin()).sum().backward()


@needs_kernels
@pytest.mark.parametrize("rows", [1, 64], ids=["a few sums, whose runs often agree", "many"])
def test_a_backward_that_sums_in_any_order_proves_no_harm(rows):
    def backward(gradient, x, padding):
        indices = functional.pad(torch.arange(x.numel()).float().view_as(x), padding, mode="reflect")
        return add_at(indices.long().flatten(), gradient.flatten(), x.numel()).view_as(x)

    with kernels(reflection_pad1d_backward=backward):
        for seed in range(30):
            add_at = summing_in_any_order(seed)
            assert_quiet(watch(padded, leaf(rows, 1, 4)))


@needs_kernels
def test_nor_does_a_forward_that_does():
    add_at, table = summing_in_any_order(0), leaf(8, 4)

    def sum_of_rows(x, *_):
        return add_at(torch.zeros(x.numel(), dtype=torch.long), x.flatten(), 1).view(())

    def program():
        loss = checkpoint(lambda x: (table[torch.tensor([0, 1, 2, 3])] * x).trace().sin(), leaf(4, 4).exp(), **kind)
        table.data[7] += 1  # a row that it does not read
        loss.backward()

    kind = {"use_reentrant": False}
    with kernels(trace=sum_of_rows):
        for _ in range(20):
            assert_quiet(watch(program))


@pytest.mark.parametrize(("dtype", "change"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2), (torch.float16, 1e-3)])
def test_a_change_as_small_as_rounding_is_still_proved(dtype, change):
    def program():
        weight = torch.ones(8, dtype=dtype)
        loss = (leaf(8).to(dtype) * weight).float().sum()  # SAVED
        weight.data[0] += change  # WRITE
        loss.backward()

    assert_marked(watch(program).findings, silent=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", [0, -1e4, -1e9, "least", -torch.inf])
def test_neither_a_mask_nor_a_start_from_zero_hides_a_change(masked, dtype):
    mask = torch.full((8, 8), torch.finfo(dtype).min if masked == "least" else masked, dtype=dtype).triu(1)
    bias = torch.zeros(8, dtype=dtype)

    def scores(x):
        return (x + mask + bias).softmax(-1)  # SAVED

    def program():
        loss = checkpoint(scores, leaf(8, 8).to(dtype), use_reentrant=False).square().sum()
        bias.add_(torch.arange(8) / 20)  # WRITE
        loss.backward()

    assert_marked(watch(program).findings, silent=True)


@pytest.mark.parametrize(("row", "is_last"), [(0, False), (3, True)], ids=["a row that it read", "another"])
def test_side_outputs_prove_no_harm(row, is_last):
    table = leaf(4, 4)

    def bag(x):
        total = functional.embedding_bag(torch.tensor([[0, 1]]), x + table).sum()
        return total if is_last else total + x.sin().sum()

    def program():
        loss = checkpoint(bag, leaf(4, 4), use_reentrant=False)
        table.data[row] += 1
        loss.backward()

    assert_quiet(watch(program))


@needs_kernels
def test_a_backward_that_never_repeats_gets_a_note_and_no_verdict():
    with kernels(reflection_pad1d_backward=lambda gradient, x, _: torch.randn_like(x)):
        explanation = watch(padded, leaf(64, 1, 4))
    assert explanation.findings == []
    assert "gives other results each time" in explanation.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_no_tensor_of_ours_is_made_inside_inductors_call(checkpointed, monkeypatch):
    """CUDA graph trees refuse one that outlives it. Products alone need no C++ compiler."""
    made = {True: [], False: []}

    def spied(make):
        def spy(tensor):
            frame, is_inside = sys._getframe(), False
            while frame := frame.f_back:
                is_inside |= "torchinductor" in frame.f_code.co_filename
            made[is_inside].append(tensor.shape)
            return make(tensor)

        return spy

    for name in ("extremes", "sample"):
        monkeypatch.setattr(values, name, spied(getattr(values, name)))
    torch._dynamo.reset()
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    compiled = torch.compile(model)

    def loss(_):
        x = leaf(4, 8)
        return (checkpoint(compiled, x, use_reentrant=True) if checkpointed else compiled(x)).sin().sum()

    explanation = watch(fit, model.parameters(), loss, 2, closely="all")
    assert (len(made[True]), bool(made[False])) == (0, True)
    assert (explanation.findings, explanation.failure) == ([], None)
    assert "Compiled code ran" in explanation.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, 5], ids=["watched closely", "later"])
def test_a_write_to_what_inductors_code_reads_in_a_checkpoint_is_still_found(earlier):
    torch._dynamo.reset()
    compiled, weight, other = torch.compile(lambda x, y: x @ y), leaf(4, 4), torch.eye(4)

    def loss(step):
        out = checkpoint(lambda x: compiled(x * weight, other).tanh(), leaf(4, 4), use_reentrant=True)  # SAVED
        other.mul_(1 + (step == earlier))  # WRITE
        return out.sum()

    (finding,) = watch(fit, [weight], loss, earlier + 1).findings
    assert "# WRITE" in finding["write"]["source"]
