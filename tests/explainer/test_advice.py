"""Each piece of advice is followed to the letter, and must mend the job that got it.

A job takes `how`: "fault", "reference", or the name of an alternative, whose row quotes the advice. A `harmful`
alternative is one that the advice rules out for this job. It must miss the reference, which shows that a miss is seen.
"""

import math
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from repros.compat import no_buffer_sync, torch_since
from repros.explainer.detectors import KINDS
from tests.explainer import advice, ranks
from tests.explainer.marks import Descent, assert_quiet, fit, leaf, needs_scaler, watch
from tests.explainer.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Converting a tensor")
X = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3).sin()
ABOUT_RANKS = "ranks-differ", "collective-mismatch", "ready-twice"


class Row(NamedTuple):
    kind: str
    job: Callable
    fixes: dict[str, str]
    harmful: dict[str, str]
    tolerance: float
    on_two_ranks: bool


ROWS, RERUNS = [], []
REMARKS = ["The function runs again in backward"]  # there is nothing to do about these


def advised(kind, harmful=(), tolerance=1e-5, on_two_ranks=False, marks=(), **fixes):
    def add(job):
        row = Row(kind, job, fixes, dict(harmful), tolerance, on_two_ranks)
        ROWS.append(pytest.param(row, id=job.__name__, marks=marks))
        return job

    return add


def linear(inputs=3, outputs=3):
    return nn.Linear(inputs, outputs, dtype=torch.float64)


def flat(*modules):
    return torch.cat([each.detach().flatten() for module in modules for each in module.state_dict().values()])


def gradient(loss):
    """Make a job of a layer's loss. Its reference is a finite difference, which owes nothing to autograd."""

    @torch.no_grad()
    def nudged(at, by):
        torch.manual_seed(0)
        layer = linear()
        layer.weight.view(-1)[at] += by
        return loss(layer, "reference")

    @wraps(loss)
    def job(how):
        if how == "reference":
            return torch.stack([(nudged(at, 1e-6) - nudged(at, -1e-6)) / 2e-6 for at in range(9)])
        layer = linear()
        loss(layer, how).backward()
        Descent(layer.parameters()).step()
        return X.new_zeros(9) if layer.weight.grad is None else layer.weight.grad.flatten()

    return job


def descend(loss, *modules):
    """A reference's step. It keeps no graph and uses no `.grad`, so nothing can leak from one loss to another."""
    parameters = [each for module in modules for each in module.parameters()]
    for parameter, slope in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.data = parameter.data - 0.01 * slope


def learn(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()


# Loops with several losses


def gan():
    maker, critic = linear(), nn.Sequential(linear(), nn.Tanh(), linear(3, 1))
    return maker, critic, Descent(maker.parameters()), Descent(critic.parameters())


def critic_loss(critic, fake):
    return F.softplus(-critic(X + 4)).mean() + F.softplus(critic(fake)).mean()


def gan_reference():
    maker, critic, _, _ = gan()
    for _ in range(3):
        descend(critic_loss(critic, maker(X)), critic)
        descend(F.softplus(-critic(maker(X))).mean(), maker)
    return flat(maker, critic)


@advised(
    "overwritten",
    again="Run the forward again after the step",
    cleared="call this optimizer's zero_grad after that backward",
    harmful={"step_last": "Move the step after the backward only if it is to learn from that loss too"},
)
def dcgan(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        if how != "cleared":
            for_critic.zero_grad()
        critic_loss(critic, (fake := maker(X)).detach()).backward()
        score = critic(fake)
        if how != "step_last":
            for_critic.step()
        learn(for_maker, F.softplus(-(critic(fake) if how in ("again", "cleared") else score)).mean())
        if how == "step_last":
            for_critic.step()
        if how == "cleared":
            for_critic.zero_grad()
    return flat(maker, critic)


@advised(
    "overwritten",
    again="run it again after the change",
    harmful={"change_last": "Move the change after backward only if it does not use .grad"},
)
def dcgan_updated_by_hand(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, _ = gan()

    @torch.no_grad()
    def change():
        for each in critic.parameters():
            each -= 0.01 * each.grad

    for _ in range(3):
        critic.zero_grad()
        critic_loss(critic, (fake := maker(X)).detach()).backward()
        score = critic(fake)
        if how != "change_last":
            change()
        learn(for_maker, F.softplus(-(critic(fake) if how == "again" else score)).mean())
        if how == "change_last":
            change()
    return flat(maker, critic)


@advised(
    "graph-reused",
    detach="give that one the tensor detached",
    harmful={"retain": "retain_graph=True is right only if", "anew": "If both losses are to train what made"},
)
def gan_that_shares_its_fakes(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        for_maker.zero_grad()
        fake = maker(X)
        learn(for_critic, critic_loss(critic, fake.detach() if how == "detach" else fake), retain_graph=how == "retain")
        F.softplus(-critic(maker(X) if how == "anew" else fake)).mean().backward()
        for_maker.step()
    return flat(maker, critic)


def gan_with_a_cut(cut, how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        for_maker.zero_grad()
        learn(for_critic, critic_loss(critic, maker(X) if how == "both" else cut(maker)))
        F.softplus(-critic(cut(maker) if how == "fault" else maker(X))).mean().backward()
        for_maker.step()
    return flat(maker, critic)


FOR_BOTH = {"both": "For the loss that is to train the parameters behind this cut, and for no other"}


@advised("no-gradient", whole="use the tensor itself, not a detached one", harmful=FOR_BOTH)
def gan_on_detached_fakes(how):
    return gan_with_a_cut(lambda maker: maker(X).detach(), how)


@advised("no-gradient", whole="run this part with gradients on", harmful=FOR_BOTH)
def gan_on_fakes_from_no_grad(how):
    return gan_with_a_cut(torch.no_grad()(lambda maker: maker(X)), how)


@advised("no-gradient", freeze="as a teacher's are, call requires_grad_(False) on them", harmful=FOR_BOTH)
def teacher_in_the_optimizer(how):
    student, teacher = linear(), linear().requires_grad_(how != "freeze")
    optimizer = Descent([*student.parameters(), *teacher.parameters()])
    for _ in range(3):
        with torch.set_grad_enabled(how == "both"):
            target = teacher(X)
        loss = F.mse_loss(student(X), target)
        descend(loss, student) if how == "reference" else learn(optimizer, loss)
    return flat(student, teacher)


@advised(
    "no-gradient",
    ahead="Move zero_grad to just ahead of the first backward that this step is to learn from",
    harmful={"after": ""},
)
def gan_that_clears_too_late(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        if how == "ahead":
            for_critic.zero_grad()
        critic_loss(critic, maker(X).detach()).backward()
        if how == "fault":
            for_critic.zero_grad()
        for_critic.step()
        if how == "after":
            for_critic.zero_grad()
        learn(for_maker, F.softplus(-critic(maker(X))).mean())
    return flat(maker, critic)


def actor_and_critic(how):
    trunk, actor, critic = modules = nn.ModuleList([nn.Sequential(linear(), linear(), nn.Tanh()), linear(), linear()])
    optimizer = Descent(modules.parameters())
    for _ in range(3):
        features = trunk(X)
        first, second = actor(features).square().mean(), critic(trunk(X) if how == "anew" else features).exp().mean()
        if how == "reference":
            descend(first + second, modules)
            continue
        optimizer.zero_grad()
        if how != "add":
            first.backward(retain_graph=how in ("retain", "step_early", "step_last"))
        if how == "step_early":
            optimizer.step()
        (first + second if how == "add" else second).backward()
        optimizer.step()
    return flat(modules)


advised(
    "graph-reused",
    anew="make it anew for each backward",
    add="if one step is to learn from both, add them up and call backward once",
    retain="retain_graph=True is right only if both passes are meant to go through it",
)(actor_and_critic)


@advised("overwritten", step_last="Move the step after the backward only if it is to learn from that loss too")
def actor_and_critic_with_an_early_step(how):
    return actor_and_critic("step_early" if how == "fault" else how)


def windows(how, retain=False):
    cell, state = nn.GRUCell(3, 3, dtype=torch.float64), torch.zeros_like(X)
    optimizer = Descent(cell.parameters())
    for _ in range(3):
        if how == "reference":
            values = cell(X, state).tolist()
            descend(cell(X, state).square().mean(), cell)
            state = X.new_tensor(values)
        else:
            state = cell(X, state.detach() if how == "detach" else state)
            learn(optimizer, state.square().mean(), retain_graph=retain or how == "retain")
    return flat(cell)


advised(
    "graph-reused",
    detach="To stop the gradient at the state that is carried over, detach it",
    harmful={"retain": "Otherwise it hides the error"},
)(windows)


@advised("overwritten", detach="Detach the state that is carried over from the last step")
def windows_with_the_graph_retained(how):
    return windows(how, retain=True)


@advised("overwritten", again="If it is no such state, run its forward again after the step")
def features_from_before_the_step(how):
    trunk = nn.Sequential(linear(), nn.Tanh(), linear())
    optimizer, features = Descent(trunk.parameters()), trunk(X)
    step = partial(learn, optimizer, retain_graph=True) if how != "reference" else lambda loss: descend(loss, trunk)
    step(features.exp().mean())
    step(F.mse_loss(features if how == "fault" else trunk(X), trunk(-X)))
    return flat(trunk)


@advised(
    "graph-reused",
    add="If one step is to learn from both losses, add them up and call backward once",
    harmful={"detach": "To stop the gradient at the state"},
)
@gradient
def a_backward_for_each_token(layer, how):
    state, total = X, 0
    for _ in range(3):
        state = layer(state.detach() if how == "detach" else state).tanh()
        total = total + state.sum()
        if how == "fault":
            state.sum().backward()
    return total


# Writes


@advised(
    "overwritten",
    clone="Have that forward compute with a clone of the parameter",
    later="Move the change after backward only if it does not use .grad, and nothing reads the parameter in between",
)
def clipped_weights(how):
    first, second = linear(), linear()
    clip = torch.no_grad()(lambda: second.weight.clamp_(-0.1, 0.1))
    loss = F.linear(first(X), second.weight.clone() if how == "clone" else second.weight).sum()
    if how == "reference":
        return second.weight.sum(0).detach().outer(X.sum(0))
    if how != "later":
        clip()
    loss.backward()
    clip()
    return first.weight.grad


@advised("overwritten", clone="Compute with a clone of the buffer", later="if nothing reads it in between, update it")
@gradient
def queue_of_keys(layer, how):
    layer.register_buffer("queue", X.T.clone())
    loss = (layer(X) @ (layer.queue.clone() if how == "clone" else layer.queue)).logsumexp(1).sum()
    if how == "later":
        loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(layer.queue.zero_))
    else:
        layer.queue.zero_()
    return loss


@advised(
    "overwritten",
    clone="Have the earlier forward use a clone of the statistics",
    early="run its backward ahead of this forward, and still after zero_grad",
)
@gradient
def statistics_read_and_then_updated(layer, how):
    norm = nn.BatchNorm1d(3, affine=False, dtype=torch.float64)
    statistics = [each.clone() if how == "clone" else each for each in (norm.running_mean, norm.running_var)]
    first = F.batch_norm(layer(X), *statistics).square().sum()
    if how == "early":
        first.backward()
    return norm(layer(X)).exp().sum() + (0 if how == "early" else first)


@advised(
    "overwritten",
    result="Pass inplace=False, and give the layer's result to any later line that relied on the write",
    harmful={"flag_alone": ""},
)
@gradient
def skip_connection_after_an_activation(layer, how):
    skip = layer(X).tanh()
    activated = F.relu(skip, inplace=how in ("fault", "reference"))
    return (activated.square() + (activated if how == "result" else skip)).sum()


@advised(
    "overwritten",
    new="Write out of place (x = x + y, not x += y), and give the new tensor to all that relied on the write",
    clone="If it has to be in place, give the line that saves a clone",
)
@gradient
def residual(layer, how):
    hidden = layer(X)
    branch = (hidden.clone() if how == "clone" else hidden).sin()
    hidden = hidden + branch if how == "new" else hidden.add_(branch)
    return hidden.square().sum()


@advised(
    "overwritten",
    clone="Give the line that saves a clone of the tensor",
    cat="Or build a new tensor (torch.cat, torch.where) in place of the write, and use it from then on",
)
@gradient
def slice_assigned(layer, how):
    tokens = layer(X)
    mixed = (tokens[1:].clone() if how == "clone" else tokens[1:3]).sin()[:2]
    if how == "cat":
        return torch.cat([tokens[:2], mixed]).square().sum()
    tokens[2:] = mixed
    return tokens.square().sum()


@advised("overwritten", clone="if it saved its own result, go on with a clone of that")
@gradient
def result_assigned(layer, how):
    gates = layer(X).sigmoid()
    gates = gates.clone() if how == "clone" else gates
    gates[0] = 0
    return gates.square().sum()


class Double(torch.autograd.Function):
    """As a Triton kernel's wrapper, which stores into its argument."""

    @staticmethod
    def forward(ctx, x, kernel):
        kernel(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None


def through_numpy(x):
    x.detach().numpy()[...] *= 2


@advised("overwritten", clone="go on with a clone of that")
@gradient
def raw_write(layer, how):
    gates = layer(X).sigmoid()
    return Double.apply(gates.clone() if how == "clone" else gates, through_numpy).sum()


@advised("overwritten", clone="Give the kernel a clone to write to, and use that from then on")
@gradient
def triton_kernel(layer, how):
    triton = pytest.importorskip("triton", minversion="3.2")  # older interpreters do not store as a GPU does
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setitem(globals(), "tl", triton.language)

        @triton.jit
        def double(x):
            at = x + tl.program_id(0)  # noqa: F821
            tl.store(at, 2 * tl.load(at))  # noqa: F821

        gates = layer(X).sigmoid()
        return Double.apply(gates.clone() if how == "clone" else gates, double[(12,)]).sum()


# Checkpoints and hooks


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


# Cuts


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
    return (torch.ops.aten.detach_copy(hidden) if how == "fault" else hidden.clone()).sin().sum()


@advised("no-gradient", unfrozen="Check that the parameters to train have requires_grad set")
@gradient
def all_frozen(layer, how):
    return layer.requires_grad_(how == "unfrozen")(X).sin().sum()


# NaN and inf


@advised("non-finite", stable="Use a stable form if there is one, such as log_softmax or logsumexp", harmful={
    "clamp": "by a clamp, which passes no gradient beyond its limit",
    "hidden": "nan_to_num",
    "skipped": "skipping such steps, would only hide it",
})  # fmt: skip
@gradient
def log_of_a_softmax(layer, how):
    scores = layer(X) + X.new_tensor([0, 800, 0])
    if how in ("stable", "reference"):
        return -scores.log_softmax(1)[:, 0].mean()
    loss = -scores.softmax(1).clamp(min=1e-9 if how == "clamp" else 0).log()[:, 0].mean()
    return {"hidden": loss.nan_to_num(), "skipped": 0 * scores.sum()}.get(how, loss)


@advised("non-finite", epsilon="Otherwise keep its input in range by an epsilon", clamp="by a clamp")
@gradient
def mean_of_an_empty_selection(layer, how):
    chosen = X.new_tensor([[1, 1, 0]]).expand(4, 3)
    totals, counts = (layer(X).sin() * chosen).sum(0), chosen.sum(0)
    if how == "reference":
        return totals[:2].sum() / 4
    return (totals / {"epsilon": counts + 1e-9, "clamp": counts.clamp(min=1)}.get(how, counts)).sum()


@advised("non-finite", lower="If the input grows each step, lower the learning rate")
def divergence(how):
    weight, x, y = torch.zeros(3, requires_grad=True), torch.eye(3) * 2, torch.ones(3)
    if how == "reference":
        return torch.linalg.solve(x, y)
    optimizer = Descent([weight])
    for _ in range(12):
        learn(optimizer, (x @ weight - y).square().sum() * (10 if how == "lower" else 1e6))  # its rate is fixed
    return weight.detach()


@advised(
    "non-finite",
    guard="Keep this operation's input away from where its derivative is undefined",
    harmful={"masked": "Guard the input: a mask on the result does not reach the gradient"},
)
@gradient
def distances_with_a_zero_diagonal(layer, how):
    squares = (layer(X)[:, None] - layer(X)).square().sum(2)
    roots = (squares.clamp(min=1e-30) if how == "guard" else squares).sqrt()
    return (torch.where(squares > 0, roots, 0) if how == "masked" else roots).sum()


@advised(
    "non-finite",
    zeroed="Mask with torch.finfo(dtype).min, and zero the result of any row that is wholly masked",
    harmful={"spread": "softmax spreads such a row over what was to be hidden"},
)
@gradient
def a_row_of_padding(layer, how):
    scores, hidden = layer(X), torch.ones(4, 3, dtype=torch.bool).triu()
    if how == "reference":
        return sum(scores[at, :at].softmax(0) @ scores[at, :at] for at in range(1, 4))
    weights = scores.masked_fill(hidden, -math.inf if how == "fault" else torch.finfo(X.dtype).min).softmax(1)
    return ((weights.masked_fill(hidden.all(1, keepdim=True), 0) if how == "zeroed" else weights) * scores).sum()


@advised(
    "non-finite",
    tolerance=0.02,
    float32="Run it in float32 or bfloat16",
    bfloat16="Run it in float32 or bfloat16",
    first="if its result is scaled down afterwards, scale its input instead",
)
@gradient
def scores_that_overflow(layer, how):
    dtype = {"reference": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16}.get(how, torch.float16)
    queries = (layer(X) * 1000).to(dtype)
    return (queries / 1000 * queries if how == "first" else queries * queries / 1000).double().sum()


@advised("non-finite", mended="Check the data", filled="fill any tensor that comes from torch.empty")
@gradient
def bad_data(layer, how):
    data = X.new_tensor([0, math.nan if how in ("fault", "filled") else 0, 0])
    return (layer(X) + (data.zero_() if how == "filled" else data)).sin().sum()


@advised("non-finite", mended="Check how it is initialised or loaded")
@gradient
def bad_weights(layer, how):
    layer.bias.detach().numpy()[1] = math.nan if how == "fault" else 0
    return layer(X).sin().sum()


# Optimizers and scalers


@advised(
    "scaled-gradients",
    marks=needs_scaler,
    once="Clip once, after the step's last backward, and call scaler.unscale_(optimizer) just before that",
    harmful={"each_time": ""},
)
def clipped_while_accumulating(how):
    layer, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu", enabled=how != "reference")
    optimizer = Descent(layer.parameters())
    for at, x in enumerate(X.float()):
        scaler.scale(layer(x).exp().sum()).backward()
        if how in ("fault", "each_time") or at == 3:
            if how != "fault":
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    scaler.step(optimizer)
    return flat(layer)


# Under DDP. Each rank has half of the data, and a reference does the work of both.


def halves(how):
    return X.chunk(2) if how == "reference" else [X.chunk(2)[torch.distributed.get_rank()]]


def wrap(model, how, **options):
    return model if how == "reference" else DistributedDataParallel(model, **options)


class Shifted(nn.Module):
    """Each forward moves its buffer, by the rank's own data."""

    def __init__(self, how, norm):
        super().__init__()
        self.layer, self.norm, self.how = linear(), norm, how
        self.register_buffer("scale", X.new_ones(3))

    def forward(self, x):
        self.scale = self.scale + x.mean(0)
        return self.norm(self.layer(x) * (self.scale if self.how == "fault" else self.scale.clone())).sin().sum()


@advised(
    "overwritten",
    on_two_ranks=True,
    clone="Compute with a clone of the buffer",
    harmful={"no_sync": "Turning buffer sync off would let the ranks' buffers drift apart"},
)
def buffer_that_ddp_rewrites(how):
    model = Shifted(how, nn.Identity())
    if how == "reference":  # the second forward starts from rank 0's buffer
        starts = [(1, 1 + X[:2].mean(0))] * 2
        scaled = [model.layer(x) * (at + x.mean(0)) for x, both in zip(X.chunk(2), starts, strict=True) for at in both]
        return torch.autograd.grad(torch.cat(scaled).sin().sum() / 2, model.layer.weight)[0]
    ddp, (x,) = wrap(model, how, **(no_buffer_sync() if how == "no_sync" else {})), halves(how)
    (ddp(x) + ddp(x)).backward()
    return model.layer.weight.grad


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = linear(), nn.BatchNorm1d(3, dtype=torch.float64)
        self.register_buffer("shift", X.new_zeros(3))

    def forward(self, x):
        return (self.norm(self.layer(x)) + self.shift + self.layer(x)).sin().sum()


@advised(
    "overwritten",
    on_two_ranks=True,
    marks=pytest.mark.skipif(torch_since("2.12"), reason="from torch 2.12 it raises nothing, and does no harm"),
    no_sync="Turn buffer sync off (forward_sync_buffers=False, or broadcast_buffers=False where DDP lacks that). "
    "BatchNorm trains as before. If another buffer must be equal on all ranks, broadcast it yourself ahead of the "
    "first forward",
)
def batch_norm_called_twice(how):
    model, parts = Normalised(), halves(how)
    ddp = wrap(model, how, **(no_buffer_sync() if how == "no_sync" else {}))
    model.shift.copy_(parts[0][0])
    if how == "no_sync":
        torch.distributed.broadcast(model.shift, 0)
    (sum(ddp(x) + ddp(x * x) for x in parts) / len(parts)).backward()
    return model.layer.weight.grad


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.other = linear(), linear()

    def forward(self, x, use):
        return (self.always(x) + use(self.other, x.to(self.other.weight.dtype))).square().sum()


def used(layer, x):
    return layer(x)


def unused(layer, x):
    return 0


def cut_off(layer, x):
    return layer(x).detach()


def branches(how, uses=(used, used), change=lambda model: None):
    """DDP is built ahead of `change`, unless `how` is "before"."""
    model, parts = Branches(), halves(how)
    if how in ("before", "reference"):
        change(model)
    ddp = wrap(model, how, find_unused_parameters=how == "flag")
    if how not in ("before", "reference"):
        change(model)
    if how == "again":
        ddp = wrap(model, how)
    optimizer = Descent(model.parameters())
    for use in uses:
        learn(optimizer, sum(ddp(x, use) for x in parts) / len(parts))
    return flat(model)


def freeze(model):
    model.other.requires_grad_(False)


under_ddp = partial(advised, "no-gradient", on_two_ranks=True)


@under_ddp(flag="If they are used in some steps only, pass find_unused_parameters=True")
def layer_used_now_and_then(how):
    return branches(how, [unused, used])


@under_ddp(before="If they are never to train, freeze them before DDP is built")
def layer_never_used(how):
    return branches(how, [unused] * 2, freeze if how == "before" else lambda _: None)


@under_ddp(
    use="If they are to train in every step, make their output reach the loss",
    harmful={"flag": "the flag would only hide that they do not"},
)
def layer_forgotten(how):
    return branches(how, [used if how in ("use", "reference") else unused] * 2)


@under_ddp(before="call requires_grad_(False) on them before DDP is built")
def teacher_under_ddp(how):
    return branches(how, [cut_off] * 2, freeze if how == "before" else lambda _: None)


@under_ddp(whole="use the tensor itself", harmful={"flag": "would only silence DDP, and leave them untrained"})
def cut_under_ddp(how):
    return branches(how, [used if how in ("whole", "reference") else cut_off] * 2)


@under_ddp(
    before="Freeze them before DDP is built",
    again="build DDP again afterwards",
    flag="If they train in some steps only, pass find_unused_parameters=True",
)
def frozen_after_ddp(how):
    return branches(how, change=freeze)


@under_ddp(
    before="Convert the model before DDP is built", harmful={"flag": "find_unused_parameters=True does not help"}
)
def converted_after_ddp(how):
    return branches(how, change=lambda model: model.other.float())


@under_ddp(
    before="Change the model before DDP is built", harmful={"flag": "what took their place would not be averaged"}
)
def replaced_after_ddp(how):
    return branches(how, change=lambda model: setattr(model, "other", linear()))


def _in_a_rank(rank, job, how, folder):
    torch.manual_seed(0)
    result = job(how)
    if rank == 0:
        torch.save(result, folder / how)


def run(row, how, folder):
    """The explanation, and what the job gave unless it raised."""
    if row.on_two_ranks:
        explanation = on_ranks(_in_a_rank, row.job, how, folder)
        return explanation, torch.load(folder / how, weights_only=True) if (folder / how).exists() else None
    results = []
    return watch(lambda: results.append(row.job(how))), next(iter(results), None)


def assert_advised(explanation, kind, quotes):
    told = explanation.findings + explanation.warnings
    assert {each["kind"] for each in told} == {kind}, str(explanation)
    for quote in quotes:
        assert quote in told[0]["advice"], "the advice has changed: have the job follow its new words"
    return told[0]


@pytest.mark.parametrize("row", ROWS)
def test_each_alternative_mends_the_job(row, tmp_path):
    torch.manual_seed(0)
    reference = row.job("reference")
    assert_advised(run(row, "fault", tmp_path)[0], row.kind, [*row.fixes.values(), *row.harmful.values()])
    for how in [*row.fixes, *row.harmful]:
        explanation, result = run(row, how, tmp_path)
        is_right = result is not None and bool((result - reference).norm() < row.tolerance * reference.norm())
        assert is_right == (how in row.fixes), (how, result, reference, str(explanation))
        if is_right:
            assert_quiet(explanation)


# Advice for a line that was not seen. A job is given None, and then the advice.


def rerun(kind, role, quote, marks=()):
    def add(job):
        RERUNS.append(pytest.param(quote, kind, role, job, id=job.__name__, marks=marks))

    return add


def late(fault, told):
    def program():
        for _ in range(6):
            leaf(1).sum().backward()
        fault(leaf(3)).sum().backward()

    return watch(program, closely=told and re.search(r"`--closely (\d+)`", told)[1])


@rerun("no-gradient", "cut", "Run it again with `--closely 6`, which watches every operator of that step")
def late_cut(told):
    return late(lambda x: x.detach(), told)


def overwrite(x):
    return x.exp().add_(1).sum()


@rerun(
    "overwritten",
    "write",
    "Put the forward inside `with repros.explain():` too, or run the script with `repros explain`",
)
def forward_outside_the_block(told):
    return watch(lambda: overwrite(leaf(3)).backward()) if told else watch(overwrite(leaf(3)).backward)


@rerun("overwritten", "write", "Run it once without torch.compile or the tracer, to get both lines")
def traced(told):
    def program(x):
        return torch.autograd.grad(overwrite(x), x)

    return watch(program if told else make_fx(program), leaf(3))


@rerun("overwritten", "write", "Run without torch.compile and custom kernels to get the line")
def written_through_numpy(told):
    def program():
        result = leaf(3).exp()
        result.data.mul_(2) if told else through_numpy(result)
        result.sum().backward()

    return watch(program)


def root(x):
    return (x * 0).sqrt().sum()


@rerun("non-finite", "made", "run it without torch.compile", pytest.mark.slow)
def compiled_backward(told):
    weight, loss = leaf(3), root if told else torch.compile(root, backend="aot_eager")
    return watch(fit, [weight], lambda _: loss(weight))


def _bad_on_rank_one(rank):
    ddp = DistributedDataParallel(linear())
    fit(ddp.parameters(), lambda _: (ddp(X).square() * (1 - rank)).sqrt().sum())
    if not rank:
        ranks.own_explanation.findings[0]["alone"] = dict(ranks.own_explanation.findings[0])


@rerun("non-finite", "made", "Look at the other ranks")
def from_another_rank(told):
    explanation = on_ranks(_bad_on_rank_one)
    if not told:
        explanation.findings = [explanation.findings[0]["alone"]]
    return explanation


@pytest.mark.usefixtures("long_job")
@pytest.mark.parametrize(("quote", "kind", "role", "job"), RERUNS)
def test_a_run_as_advised_names_the_line(quote, kind, role, job):
    first = assert_advised(job(None), kind, [quote])
    second = assert_advised(job(first["advice"]), kind, [])
    assert [role in [place["role"] for place in each["places"]] for each in (first, second)] == [False, True]


def test_all_advice_is_followed_here():
    quotes = {quote for each in ROWS for row in each.values for quote in [*row.fixes.values(), *row.harmful.values()]}
    quotes = {*quotes, *(each.values[0] for each in RERUNS), *REMARKS} - {""}
    found = advice.clauses(set(KINDS) - set(ABOUT_RANKS))
    untested = [each for each in sorted(found) if not any(quote in each or each in quote for quote in quotes)]
    assert not untested, "add a job that follows each of these:\n" + "\n".join(untested)
