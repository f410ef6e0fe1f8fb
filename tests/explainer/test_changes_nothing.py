"""Under `explain`, sound programs give the same bits and no finding. This also pins the private API it uses."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import repros
from repros.explainer.detectors.overwritten.history import WriteHistory
from tests.explainer.marks import spoil

FLAT, SEQUENCE, IMAGE, VOLUME = (4, 6), (4, 6, 6), (4, 6, 6, 6), (2, 6, 4, 4, 4)
ACTIVATIONS = "ReLU ReLU6 LeakyReLU RReLU ELU CELU SELU SiLU Mish Hardtanh Hardswish Hardsigmoid Dropout"
PLAIN = "GELU GLU PReLU Sigmoid Tanh Softplus Softsign Softshrink Hardshrink Tanhshrink LogSigmoid AlphaDropout Flatten"
LAYERS = {
    **{name: (lambda name=name: getattr(nn, name)(), FLAT) for name in f"{ACTIVATIONS} {PLAIN}".split()},
    **{f"{name}-inplace": (lambda name=name: getattr(nn, name)(inplace=True), FLAT) for name in ACTIVATIONS.split()},
    **{
        name.format(n): (lambda name=name, n=n, args=args: getattr(nn, name.format(n))(*args), shape)
        for n, shape in enumerate([SEQUENCE, IMAGE, VOLUME], start=1)
        for name, args in {
            "Conv{}d": (6, 3, 3),
            "ConvTranspose{}d": (6, 3, 3),
            "LazyConv{}d": (3, 3),
            "BatchNorm{}d": (6,),
            "LazyBatchNorm{}d": (),
            "InstanceNorm{}d": (6, 1e-5, 0.1, True, True),
            "MaxPool{}d": (2,),
            "AvgPool{}d": (2,),
            "AdaptiveMaxPool{}d": (2,),
            "AdaptiveAvgPool{}d": (2,),
            "Dropout{}d": (),
            "ReflectionPad{}d": (1,),
            "ReplicationPad{}d": (1,),
            "CircularPad{}d": (1,),
            "ZeroPad{}d": (1,),
        }.items()
    },
    "cumulative BatchNorm": (lambda: nn.BatchNorm1d(6, momentum=None), FLAT),
    "LayerNorm": (lambda: nn.LayerNorm(6), SEQUENCE),
    "GroupNorm": (lambda: nn.GroupNorm(2, 6), IMAGE),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(2), IMAGE),
    "CrossMapLRN2d": (lambda: nn.CrossMapLRN2d(3), IMAGE),
    "Softmax": (lambda: nn.Softmax(1), FLAT),
    "LogSoftmax": (lambda: nn.LogSoftmax(1), FLAT),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "PixelUnshuffle": (lambda: nn.PixelUnshuffle(2), IMAGE),
    "Unfold": (lambda: nn.Unfold(2), IMAGE),
    "LPPool2d": (lambda: nn.LPPool2d(2, 2), IMAGE),
    "FractionalMaxPool2d": (lambda: nn.FractionalMaxPool2d(2, 3), IMAGE),
    "Linear": (lambda: nn.Linear(6, 3), SEQUENCE),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), FLAT),
    "orthogonal": (lambda: nn.utils.parametrizations.orthogonal(nn.Linear(6, 3)), FLAT),
    **{name: (lambda name=name: getattr(nn, name)(6, 3, 2, dropout=0.1), SEQUENCE) for name in ("RNN", "GRU", "LSTM")},
    **{name: (lambda name=name: getattr(nn, name)(6, 3), FLAT) for name in ("RNNCell", "GRUCell", "LSTMCell")},
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(6, 2, 8), SEQUENCE),
    "TransformerDecoderLayer": (lambda: Calls(nn.TransformerDecoderLayer(6, 2, 8), lambda m, x: m(x, x)), SEQUENCE),
    "MultiheadAttention": (lambda: Calls(nn.MultiheadAttention(6, 2), lambda m, x: m(x, x, x)), SEQUENCE),
    "Bilinear": (lambda: Calls(nn.Bilinear(6, 6, 2), lambda m, x: m(x, x)), FLAT),
    "Embedding": (lambda: Calls(nn.Embedding(6, 6, sparse=True), lambda m, x: x * m(x.argmax(1))), FLAT),
    "EmbeddingBag": (lambda: Calls(nn.EmbeddingBag(6, 6), lambda m, x: x * m(x.argsort(1))), FLAT),
    "CrossEntropyLoss": (lambda: Calls(nn.CrossEntropyLoss(), lambda m, x: m(x, x.argmin(1))), FLAT),
}


class Calls(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def assert_unchanged(program):
    torch.manual_seed(0)
    plain = program()
    torch.manual_seed(0)
    with repros.explain(quiet=True) as explanation:
        watched = program()
    assert explanation.findings == []
    torch.testing.assert_close(watched, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "non-reentrant"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_in_training_mode(name, reentrant):
    build, shape = LAYERS[name]

    def program():
        layer, x = build(), torch.randn(shape, requires_grad=True)
        layer(x.detach().clone())  # a lazy layer makes its parameters here

        def block(x):
            out = layer(x * 1)
            return (out[0] if isinstance(out, tuple) else out).sin()

        optimizer = torch.optim.SGD([x, *layer.parameters()], lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            outs = [block(v) if reentrant is None else checkpoint(block, v, use_reentrant=reentrant) for v in (x, -x)]
            sum(out.sum() for out in outs).backward()
            optimizer.step()
        return [x.grad, x.detach(), *layer.state_dict().values()]

    assert_unchanged(program)


def gradient_of(function, dtype=torch.float32):
    def program():
        x = torch.randn(4, 4, dtype=dtype, requires_grad=True)
        function(x).abs().sum().backward()
        return x.grad

    return program


def penalised(x):
    (first,) = torch.autograd.grad(x.tanh().prod(), x, create_graph=True)
    return first.square()


def counted(x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        (x @ x).sum().backward()
    return x * counter.get_total_flops()


def mutated_with_permission(x):
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = x * 1
        z = y.sin()
        y.add_(1)
        z.sum().backward()
    return x


class Tagged(torch.Tensor):
    pass


def through_subclasses(x):
    made = [Tagged(torch.ones(4)), Tagged([1.0, 2.0, 3.0, 4.0]), Tagged(4).fill_(2), x.as_subclass(Tagged).sin()]
    assert {type(each) for each in made} == {Tagged}
    return sum(made).as_subclass(torch.Tensor)


PROGRAMS = {
    "tensor subclasses": gradient_of(through_subclasses),
    "a number that C++ wraps as a tensor": gradient_of(lambda x: 2000.1**x, torch.bfloat16),
    "the same in a checkpoint": gradient_of(lambda x: checkpoint(lambda v: 2.1**v, x, use_reentrant=False)),
    "second derivative": gradient_of(penalised),
    "torch.func": gradient_of(lambda x: x * torch.func.vmap(torch.func.grad(lambda v: v.sin().sum()))(x.detach())),
    "complex pinv": gradient_of(torch.linalg.pinv, torch.complex64),
    "complex svd": gradient_of(lambda x: torch.linalg.svdvals(x.conj() @ x.mH), torch.complex64),
    "fft": gradient_of(torch.fft.rfft2),
    "sparse": gradient_of(lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x).exp()),
    "inference mode": gradient_of(lambda x: x * torch.inference_mode()(lambda: torch.ones(4).add_(1))().clone()),
    "the user's dispatch mode": gradient_of(counted),
    "allow_mutation_on_saved_tensors": gradient_of(mutated_with_permission),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_less_common_programs(name):
    assert_unchanged(PROGRAMS[name])


@pytest.mark.skipif("trace" not in vars(torch.jit), reason="this release has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_tracing_still_works():
    assert_unchanged(gradient_of(lambda x: torch.jit.trace(nn.BatchNorm1d(4), x.detach())(x) * x))


def test_backward_gets_the_very_objects_that_it_would_get():
    seen = []

    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            out = x * weight
            ctx.save_for_backward(x, None, weight, out)
            return out

        @staticmethod
        def backward(ctx, grad):
            seen.extend(ctx.saved_tensors)
            return grad, grad

    weight = nn.Parameter(torch.ones(2))
    with repros.explain(quiet=True):
        x = weight * 2
        out = Keeps.apply(x, weight)
        out.sum().backward()
    assert [a is b for a, b in zip(seen, [x, None, weight, out], strict=True)] == [True, True, True, False]


def test_hooks_that_began_earlier_still_apply_and_are_watched_or_get_a_note():
    packed = []
    with saved_tensors_hooks(lambda tensor: packed.append(1) or tensor.detach(), lambda saved: saved):
        with repros.explain(quiet=True) as explanation:
            spoil()
        torch.ones(1, requires_grad=True).exp()
    assert packed == [1, 1]
    can_see_them = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    assert (bool(explanation.findings), "Enter explain" in str(explanation.notes)) == (can_see_them, not can_see_them)


def test_nothing_is_left_behind():
    owners = (torch.Tensor, torch._C._autograd, torch.autograd.Variable, torch.UntypedStorage, threading.Thread)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ZeroDivisionError), repros.explain(quiet=True), repros.explain(quiet=True):
        _ = 1 / 0
    assert [dict(vars(owner)) for owner in owners] == before
    assert torch._C._len_torch_dispatch_stack() == 0
    assert Tagged([1.0]).tolist() == torch.Tensor([1.0]).tolist() == [1.0]
    x = torch.ones(1, requires_grad=True)
    assert x.sin().grad_fn._saved_self is x  # only without hooks


def alive(tensor):
    return torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())


class SavesOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            out = (x.detach().requires_grad_() * 2).detach()  # makes a node newer than this Function's
        ctx.save_for_backward(out)
        return out


@pytest.mark.parametrize(
    "function", [torch.exp, SavesOutput.apply, lambda x: (x * 1).relu_(), lambda x: (x * 1)[1:].exp_()]
)
def test_a_graph_that_never_runs_is_freed_at_once(function):
    with repros.explain(quiet=True):
        gc.disable()
        try:
            storage = alive(function(torch.ones(3, requires_grad=True)))
            assert storage.expired()
        finally:
            gc.enable()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_still_frees_its_activations(reentrant):
    inner = []

    def block(x):
        hidden = x.exp()
        inner.append(alive(hidden))
        return hidden.sin()

    with repros.explain(quiet=True):
        out = checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=reentrant)
        assert inner[0].expired()
        out.sum().backward()
        assert inner[1].expired()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_sound_loop_copies_nothing_and_keeps_nothing_alive(reentrant, monkeypatch):
    copied = []
    monkeypatch.setattr(WriteHistory, "take_snapshot", lambda *args, **kwargs: copied.append(args))
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True))
    optimizer = torch.optim.Adam(model.parameters())
    with repros.explain(quiet=True):
        for _ in range(20):
            loss = checkpoint(model, torch.randn(4, 3, requires_grad=True), use_reentrant=reentrant).sum()
            loss.backward()
            optimizer.step()
        assert copied == []
        reference = weakref.ref(model)
        del model, optimizer, loss
        assert reference() is None


def test_compiled_code_stays_compiled_and_gets_no_guessed_line():
    def update(x, other):
        other.add_(1)
        return x.sin()

    with repros.explain(quiet=True) as explanation:
        x, other = torch.ones(3, requires_grad=True), torch.ones(3)
        y = x * other
        z = torch.compile(update, backend="aot_eager", fullgraph=True)(x, other)
        assert "Compiled" in z.grad_fn.name()
        z.sum().backward()
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()
    assert torch.equal(x.grad, x.cos())
    (finding,) = explanation.findings
    assert finding["write"] is None
    assert "Compiled code" in finding["cause"]
    assert "Compiled code" in explanation.notes[0]


def test_the_compiler_saves_the_same_tensors():
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    outputs, x = [], torch.ones(4, requires_grad=True)

    def look(graph, _):
        outputs.append([str(node.target) for node in list(graph.graph.nodes)[-1].args[0]])
        return graph

    def compile_it():
        torch._dynamo.reset()
        backend = aot_autograd(fw_compiler=look, partition_fn=min_cut_rematerialization_partition)
        torch.compile(lambda x, scale: (x * scale.clone()).tanh(), backend=backend)(x, torch.ones(4))

    compile_it()
    with repros.explain(quiet=True):
        compile_it()
    plain, watched = outputs
    assert watched == plain
