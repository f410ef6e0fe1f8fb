"""Steps whose gradients are right, or wrong only as their signature says, and whose rest may not be."""

from functools import partial

import torch
from torch import nn

from repros.harness import (
    BF16,
    FULL,
    PLAIN,
    TWO_RANKS,
    Case,
    Fails,
    NoGradient,
    Notes,
    Raises,
    WrongValues,
    control,
    failure,
    fix,
)


class Net(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.first, self.norm, self.faint = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)
        self.last, self.frozen = nn.Linear(6, 3), nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("mask", torch.tensor([0, 0, -float("inf")]))

    def forward(self, x):
        hidden = self.first(x).float()
        if "reordered" in self.how:  # the same mathematics with other rounding, and other noise in first.bias
            hidden = hidden * 3 / 3
        hidden = self.norm(hidden).tanh()
        with torch.set_grad_enabled("cut" not in self.how):
            faint = self.faint(hidden.detach())
        return self.frozen(self.last(hidden + 1e-4 * faint)).float() + self.mask.exp()


def optimizer_for(net, how, shard):
    parameters = [p for p in net.parameters() if p.requires_grad]
    if "one bias" in how:
        parameters = [net.last.bias]
    if "not the last" in how:
        parameters = [p for p in parameters if p is not net.last.weight]
    if "zero" in how:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)
    if "adam" in how:
        return torch.optim.Adam(parameters, lr=0.01, betas=(0.9, 0.99 if "other beta" in how else 0.999))
    if "small step" in how:  # for one parameter, beside large ones
        slow = {"params": [net.last.bias], "lr": 1e-5, "maximize": "uphill" in how}
        return torch.optim.SGD([{"params": [p for p in parameters if p is not net.last.bias]}, slow], lr=10)
    rate = 0.2 if "apart" in how and shard == 1 else 0.1
    if "loaded" in how or "narrow" in how:
        rate = 6e-3  # about one unit in bfloat16's last place
    options = {"maximize": "uphill" in how, "momentum": 0.9 if "momentum" in how else 0}
    return torch.optim.SGD(parameters, rate, **options)


def train(run, how=""):
    how = how.split(", ")
    net = Net(how)
    if "narrow" in how:
        net.last.bfloat16()
    if "faint sign" in how:
        net.faint.bias.register_hook(torch.neg)
    for word, factor in {"nan gradient": float("nan"), "other gradient": 2}.items():
        if word in how:
            net.last.weight.register_hook(partial(torch.mul, other=factor))
    model = run.prepare(net, find_unused_parameters="find unused" in how)
    if "loaded" in how:
        net.load_state_dict({name: 3 * value for name, value in net.state_dict().items()})
    for batch in run.batches(8, 4):
        with run.autocast():
            loss = (model(batch) - 1).square().mean()
        run.backward(loss)
        run.note(named="lost" if "lost note" in how else "kept", other="changed" if "other note" in how else "same")
    if "by hand" in how:
        for parameter in filter(lambda p: p.requires_grad, net.parameters()):
            parameter.data -= 0.01 * parameter.grad / (parameter.grad.abs() + 1e-8)
    elif "no step" not in how:
        run.step(optimizer_for(net, how, run.shard if run.setup.ranks else 0), clip=0.1 if "clip" in how else None)
    damage = {
        "nan weight": (net.last.bias, float("nan")),
        "nan buffer": (net.norm.running_var, float("nan")),
        "-inf buffer": (net.norm.running_mean, -float("inf")),
        "thawed": (net.frozen.weight, 0.01),
        "buffer": (net.norm.running_mean, 0.01),
        "counter": (net.norm.num_batches_tracked, 1),
    }
    for word, (tensor, amount) in damage.items():
        if word in how and ("rank 1" not in how or run.shard == 1):
            tensor.data += amount


def keep_the_mean_of_all_shards(run):
    """As SyncBatchNorm does, which needs CUDA."""
    layer = nn.Linear(4, 2)
    layer.register_buffer("mean", torch.zeros(4))
    model = run.prepare(layer)
    for batch in run.batches(8, 4):
        run.backward(model(batch).square().mean())
        layer.mean += batch.mean(0)
    if run.setup.ranks:
        torch.distributed.all_reduce(layer.mean)
    run.step()


def train_with_odd_tensors(run):
    layer = nn.Linear(4, 2)
    layer.register_buffer("adjacency", torch.sparse_coo_tensor([[0], [1]], [1.0], (10**6, 10**6)))
    layer.register_buffer("compressed", torch.eye(3).to_sparse_csr())
    layer.packed = nn.Parameter(torch.ones(3).to(torch.float8_e4m3fn), requires_grad=False)
    model = run.prepare(layer)
    for batch in run.batches(8, 4):
        run.backward(model(batch).square().mean())
    run.step()


def accumulate(run, parts=1):
    """Three steps. The keys' bias has a true gradient of zero, and micro-batches round it in another way."""
    layer = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), nn.Linear(8, 8))
    model = run.prepare(layer)
    stepping = torch.optim.AdamW(layer.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(stepping, 1)
    for _ in range(3):
        layer.zero_grad()
        for batch in run.batches(4, 5, 8):
            for part in batch.chunk(parts):
                run.backward((model(part) - 1).square().mean() / parts)
        run.step(stepping)
        schedule.step()


def two_steps(run, lazy=False):
    layers = nn.Sequential(nn.Linear(4, 6), (nn.LazyBatchNorm1d if lazy else partial(nn.BatchNorm1d, 6))(affine=False))
    model = run.prepare(layers)
    for _ in range(2):
        layers.zero_grad()
        for batch in run.batches(8, 4):
            run.backward(model(batch).exp().mean())
        run.step()


class OwnError(ArithmeticError):
    pass


def fail(run, singular=False):
    if singular:
        torch.linalg.inv(torch.zeros(2, 2))
    raise OwnError("as reported")


CUT = [Fails(NoGradient(("faint.weight", "faint.bias")))]
LOST = [Fails(Notes({"named": "lost"}))]
BOTH = [PLAIN, TWO_RANKS]
ADAM, CLIPPED = partial(train, how="adam"), partial(train, how="clip")
LOADED, NARROW = partial(train, how="loaded"), partial(train, how="narrow")
SMALL_STEP, UPHILL = partial(train, how="small step"), partial(train, how="uphill")

CASE = Case(
    "whole-step",
    "",
    report="",
    reference=train,
    compare_buffers=True,
    variants=[
        failure("reported", "", fail, [PLAIN], [Fails(Raises(ArithmeticError, "as reported"))]),
        failure("own-class", "", fail, [PLAIN], [Fails(Raises(OwnError, "as reported"))]),
        failure("aliased", "", partial(fail, singular=True), [PLAIN], [Fails(Raises(torch.linalg.LinAlgError, "inv"))]),
        failure("other-class", "", fail, [PLAIN], [Fails(Raises(RuntimeError, "as reported"))]),
        failure("cut", "", partial(train, how="cut"), BOTH, CUT),
        failure("cut-predicted", "", partial(train, how="cut"), BOTH, [Fails(WrongValues(partial(train, how="cut")))]),
        failure("cut-averaged", "", partial(train, how="cut, find unused"), [TWO_RANKS], CUT),
        failure("cut-clipped", "", partial(train, how="cut, clip"), BOTH, CUT, CLIPPED),
        failure("cut-and-nan", "", partial(train, how="cut, nan gradient"), BOTH, CUT),
        failure("cut-and-wrong", "", partial(train, how="cut, other gradient"), BOTH, CUT),
        failure("cut-and-uphill", "", partial(train, how="cut, uphill"), BOTH, CUT),
        failure("lost", "", partial(train, how="lost note"), BOTH, LOST),
        failure("lost-and-other", "", partial(train, how="lost note, other note"), [PLAIN], LOST),
        failure("lost-and-uphill", "", partial(train, how="lost note, uphill"), [PLAIN], LOST),
        failure("predicted-ascent", "", partial(train, how="uphill"), [PLAIN], [Fails(WrongValues(UPHILL))]),
        failure(
            "predicted-and-buffer", "", partial(train, how="uphill, buffer"), [PLAIN], [Fails(WrongValues(UPHILL))]
        ),
        control("good", "", partial(train, how=""), [PLAIN, TWO_RANKS, FULL]),
        fix("adam-on-noise", "", partial(train, how="adam, reordered"), BOTH, reference=ADAM),
        fix("sharded-state", "", partial(train, how="zero"), [TWO_RANKS], reference=ADAM),
        fix("shared-statistics", "", keep_the_mean_of_all_shards, [TWO_RANKS], reference=keep_the_mean_of_all_shards),
        control("odd-tensors", "", train_with_odd_tensors, [PLAIN], reference=train_with_odd_tensors),
        fix("micro-batches", "", partial(accumulate, parts=2), BOTH, reference=accumulate),
        control("two-steps", "", two_steps, BOTH, reference=two_steps),
        fix("lazy", "", partial(two_steps, lazy=True), [PLAIN], reference=two_steps),
        control("loaded", "", partial(train, how="loaded"), [BF16], reference=LOADED),
        fix("loaded-uphill", "", partial(train, how="loaded, uphill"), [PLAIN, BF16], reference=LOADED),
        fix("narrow-left-out", "", partial(train, how="narrow, not the last"), [BF16], reference=NARROW),
        fix("by-hand", "", partial(train, how="by hand"), [PLAIN], reference=ADAM),
        fix("small-step", "", partial(train, how="small step, reordered"), [PLAIN], reference=SMALL_STEP),
        control(
            "reference-takes-no-step", "", partial(train, how=""), [PLAIN], reference=partial(train, how="no step")
        ),
        control("buffer-not-compared", "", partial(train, how="buffer"), [PLAIN], compare_buffers=False),
        fix("uphill", "", partial(train, how="uphill"), [PLAIN, FULL]),
        fix("small-step-uphill", "", partial(train, how="small step, uphill"), [PLAIN], reference=SMALL_STEP),
        fix("one-bias", "", partial(train, how="one bias"), BOTH),
        fix("apart", "", partial(train, how="apart"), [TWO_RANKS, FULL]),
        fix("faint-sign", "", partial(train, how="faint sign"), [PLAIN]),
        fix("nan-weight", "", partial(train, how="nan weight"), [PLAIN, FULL]),
        fix("nan-buffer", "", partial(train, how="nan buffer, rank 1"), [FULL], compare_buffers=False),
        fix("infinite-buffer", "", partial(train, how="-inf buffer"), [PLAIN], compare_buffers=False),
        fix("thawed", "", partial(train, how="thawed"), [PLAIN]),
        fix("momentum", "", partial(train, how="momentum"), [PLAIN]),
        fix("other-beta", "", partial(train, how="adam, other beta"), [PLAIN], reference=ADAM),
        fix("buffer", "", partial(train, how="buffer"), BOTH),
        fix("buffer-on-rank-1", "", partial(train, how="buffer, rank 1"), [TWO_RANKS]),
        fix("counter", "", partial(train, how="counter"), [PLAIN]),
    ],
)
