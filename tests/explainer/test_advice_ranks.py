"""Each piece of advice about ranks, followed to the letter, leaves no finding and gives a reference's weights.

A job is a function of `way`: None for the fault, or else words of its advice. Its reference is one process that trains
on the batches of all ranks, with no DDP.
"""

import contextlib
import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from tests.explainer.marks import needs_groups
from tests.explainer.ranks import on_ranks

pytestmark = pytest.mark.slow

RANKS, STEPS = (0, 1), 4


class Net(nn.Module):
    def __init__(self, route=lambda net, x: net.b(net.a(x).tanh())):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.route = nn.Linear(3, 3), nn.Linear(3, 3), route

    def forward(self, x):
        return self.route(self, x.to(self.a.weight.dtype)).square().mean()


def batch(rank, step):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * step + rank))


def descent(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def train(model, loss=None, steps=range(STEPS), optimizer=None, after=lambda _: None):
    optimizer = optimizer or descent(model)
    for step in steps:
        optimizer.zero_grad()
        (loss or model)(batch(dist.get_rank(), step)).backward()
        optimizer.step()
        after(step)
    return model


def alone(net, loss=None, ranks=lambda _: RANKS, steps=STEPS):
    optimizer = descent(net)
    for step in range(steps):
        optimizer.zero_grad()
        (sum((loss or net)(batch(rank, step)) for rank in ranks(step)) / len(RANKS)).backward()
        optimizer.step()
    return net


JOBS = []


def advised(*ways, reference=lambda _: alone(Net()), marks=()):
    def register(job):
        JOBS.append(pytest.param(job, ways, reference, id=job.__name__, marks=marks))
        return job

    return register


# What is done to a model after DDP was built.

EARLY, AGAIN = "before DDP is built", "build DDP again"


def changed(net, change, way, **options):
    model = DDP(change(net) if way == EARLY else net, **options)
    if way != EARLY:
        change(net)
    if way == AGAIN:
        model = DDP(net)
    return train(model)


def with_a_layer(net):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    net.b = nn.Sequential(net.b, nn.Linear(3, 3))
    return net


def with_another_layer(net):
    net.b = with_a_layer(Net()).b[1]
    return net


def frozen(net):
    net.a.requires_grad_(False)
    return net


@advised(EARLY, AGAIN, reference=lambda _: alone(with_a_layer(Net())))
def added(way):
    return changed(Net(), with_a_layer, way)


@advised(EARLY, AGAIN)
def unfrozen(way):
    return changed(frozen(Net()), lambda net: net.requires_grad_(True), way)


@advised(EARLY, AGAIN, reference=lambda _: alone(Net().double()))
def converted(way):
    return changed(Net(), nn.Module.double, way)


@advised(EARLY, AGAIN, "find_unused_parameters=True", reference=lambda _: alone(frozen(Net())))
def frozen_late(way):
    return changed(Net(), frozen, way, find_unused_parameters=way == "find_unused_parameters=True")


@advised(EARLY)
def partly_converted(way):
    return changed(Net(), lambda net: net.a.double().float() and net, way)


@advised(EARLY, reference=lambda _: alone(with_another_layer(Net())))
def replaced(way):
    return changed(Net(), with_another_layer, way)


def first_only(net, x):
    return net.a(x)


def both(net, x):
    return net.a(x) + net.b(x)


def without_b(way):
    net = Net(both if way == "make their output reach the loss" else first_only)
    if way == "freeze":
        net.b.requires_grad_(False)
    return net


@advised("freeze", "make their output reach the loss", reference=lambda way: alone(without_b(way)))
def unused(way):
    return train(DDP(without_b(way)))


def in_some_steps(net, x):
    return both(net, x) if x[0, 0] > 0 else net.a(x)


@advised("find_unused_parameters=True", reference=lambda _: alone(Net(in_some_steps)))
def sometimes_unused(way):
    return train(DDP(Net(in_some_steps if way else first_only), find_unused_parameters=bool(way)))


# Gradients that are not averaged.


@advised("Call the DDP wrapper")
def bypassed(way):
    model = DDP(Net())
    return train(model, model if way else model.module)


@advised("Wrap the module that is called", reference=lambda _: alone(frozen(Net())))
def unwrapped(way):
    net = frozen(Net())
    model = DDP(net if way else nn.ModuleList([net.b]))
    train(model, model if way else net)
    return net


PLAINLY, STATIC = "use_reentrant=False", "static_graph=True"


def shared(way, inner="a", outer="a"):
    def route(net, x):
        x = getattr(net, outer)(x if outer == "a" else net.a(x))
        x = checkpoint(getattr(net, inner), x, use_reentrant=way != PLAINLY)
        return net.b(x) if inner == "a" else x

    return Net(route)


@advised(PLAINLY, STATIC, reference=lambda _: alone(shared(PLAINLY)))
def shared_with_a_checkpoint(way):
    return train(DDP(shared(way), static_graph=way == STATIC))


@advised(PLAINLY, STATIC, reference=lambda _: alone(shared(PLAINLY, "b", "b")))
def ready_twice(way):
    return train(DDP(shared(way, "b", "b"), static_graph=way == STATIC))


@advised(PLAINLY, "turn find_unused_parameters off")
def hidden_by_a_checkpoint(way):
    net = Net(lambda net, x: checkpoint(net.b, net.a(x).tanh(), use_reentrant=way != PLAINLY))
    return train(DDP(net, find_unused_parameters=way in (None, PLAINLY)))


def penalty(net):
    return net.b.weight.square().sum() + net.b.bias.square().sum()


class Penalised(Net):
    def forward(self, x):
        return self.a(x).square().mean() + penalty(self)


@advised("Move the use into", "turn find_unused_parameters off", reference=lambda _: alone(Penalised()))
def used_outside_forward(way):
    if way == "Move the use into":
        return train(DDP(Penalised(), find_unused_parameters=True))
    model = DDP(Net(first_only), find_unused_parameters=not way)
    return train(model, lambda x: model(x) + penalty(model.module))


def doubled(_):
    net = Net()
    return alone(net, lambda x: 2 * net(x))


@advised("call backward once", reference=doubled)
def two_passes(way):
    def loss(x):
        own = model(x)
        return own + own if way else own.backward(retain_graph=True) or own

    return train(model := DDP(Net()), loss)


class TwoLosses(Net):
    def forward(self, x):
        hidden = self.a(x)
        return hidden.square().mean(), self.b(hidden).square().mean()


def summed(_):
    net = TwoLosses()
    return alone(net, lambda x: sum(net(x)))


@advised("call backward once", reference=summed)
def ready_in_two_passes(way):
    def loss(x):
        first, second = model(x)
        return first + second if way else first.backward(retain_graph=True) or second

    return train(model := DDP(TwoLosses()), loss)


def accumulate(model, syncs):
    optimizer = descent(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        for is_synced in syncs:
            with contextlib.nullcontext() if is_synced else model.no_sync():
                model(batch(dist.get_rank(), step)).backward()
        optimizer.step()
    return model


@advised("last forward and backward of each step outside no_sync", reference=doubled)
def no_sync_last(way):
    return accumulate(DDP(Net()), [True, bool(way)])


@advised("last forward and backward of each step outside no_sync", reference=doubled)
def no_sync_alone(way):
    return accumulate(DDP(Net()), [False, bool(way)])


@advised("Call backward")
def by_autograd_grad(way):
    model = DDP(Net())
    parameters, optimizer = list(model.parameters()), descent(model)
    for step in range(0 if way else STEPS):
        for each, own in zip(
            parameters, torch.autograd.grad(model(batch(dist.get_rank(), step)), parameters), strict=True
        ):
            each.grad = own
        optimizer.step()
    return train(model) if way else model


@advised("same gradients on every rank")
def by_a_hook(way):
    def hook(state, bucket):
        (kept := torch.futures.Future()).set_result(bucket.buffer())
        return default_hooks.allreduce_hook(state, bucket) if way else kept

    (model := DDP(Net())).register_comm_hook(None, hook)
    return train(model)


def locally(_):
    nets = [Net() for _ in RANKS]
    optimizers = list(map(descent, nets))
    for step in range(STEPS + 1):
        for rank, net, optimizer in zip(RANKS, nets, optimizers, strict=True):
            optimizer.zero_grad()
            net(batch(rank, step)).backward()
            optimizer.step()
        for one, other in zip(*(each.parameters() for each in nets), strict=True) if step % 2 == 0 else ():
            one.data, other.data = (one.data + other.data) / 2, (one.data + other.data) / 2
    return nets[0]


@advised("PeriodicModelAverager", reference=locally, marks=needs_groups)
def never_averaged(way):
    model, averager = DDP(Net()), PeriodicModelAverager(2)
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=0)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    return train(model, steps=range(STEPS + 1), after=lambda _: way and averager.average_parameters(model.parameters()))


# Updates that differ.


@advised("Step the optimizer on every rank")
def one_rank_steps(way):
    model = DDP(Net())
    optimizer = descent(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(batch(dist.get_rank(), step)).backward()
        if way or dist.get_rank() == 0:
            optimizer.step()
    return model


@advised("step the optimizer on every rank")
def one_rank_goes_on(way):
    model = DDP(Net())
    train(model, steps=range(STEPS - 1), optimizer=(optimizer := descent(model)))
    if way or dist.get_rank() == 0:
        train(model, model if way else model.module, [STEPS - 1], optimizer)
    return model


@advised("a learning rate")
def other_rates(way):
    model = DDP(Net())
    return train(model, optimizer=descent(model, 0.1 if way else 0.1 + dist.get_rank()))


def shifted(net):
    net.a.bias.add_(1)
    return net


@advised("in the same way on every rank", reference=lambda _: alone(shifted(frozen(Net()))))
def frozen_and_loaded(way):
    model = DDP(frozen(Net()))
    if way or dist.get_rank() == 0:
        shifted(model.module)
    return train(model)


@advised("the optimizer's state", reference=lambda _: alone(Net(), ranks=lambda step: [0] if step == 1 else RANKS))
def after_join(way):
    model = DDP(Net())
    optimizer = descent(model)
    with Join([model]):
        train(model, steps=range(2 - dist.get_rank()), optimizer=optimizer)
    if way:
        dist.broadcast_object_list(state := [optimizer.state_dict()], 0)
        optimizer.load_state_dict(copy.deepcopy(state[0]))
    return train(model, steps=range(2, STEPS), optimizer=optimizer)


# Collectives that do not meet.

AGREE, JOIN = "agree on it first, by an all_reduce", "Join"


def by_the_batches_that_are_used(way):
    return alone(Net(), steps=3) if way == AGREE else alone(Net(), ranks=lambda step: RANKS if step < 3 else [0])


@advised(AGREE, JOIN, reference=by_the_batches_that_are_used)
def uneven_inputs(way):
    model, steps = DDP(Net()), torch.tensor(STEPS - dist.get_rank())
    if way == AGREE:
        dist.all_reduce(steps, dist.ReduceOp.MIN)
    with Join([model], enable=way == JOIN):
        train(model, steps=range(steps))
    dist.barrier()
    return model


def by_hand(total):
    """Data parallelism in which `total` sums a flat gradient over the ranks."""
    net = Net()
    optimizer = descent(net)
    for step in range(STEPS):
        gradients = torch.autograd.grad(net(batch(dist.get_rank(), step)), list(net.parameters()))
        flat = total(torch.cat([each.flatten() for each in gradients])) / len(RANKS)
        for each, part in zip(net.parameters(), flat.split([own.numel() for own in gradients]), strict=True):
            each.grad = part.view_as(each)
        optimizer.step()
    return net


PAD, TELL = "pad to the largest", "send each rank the sizes"


@advised(PAD, TELL)
def other_sizes(way):
    def total(flat):
        sent = nn.functional.pad(flat, (0, 2 * dist.get_rank())).repeat(2, 1)
        sizes = torch.tensor([sent.shape[1]] * 2)
        if way == PAD:
            dist.all_reduce(sizes, dist.ReduceOp.MAX)
            sent = nn.functional.pad(sent, (0, int(sizes[0]) - sent.shape[1]))
        elif way == TELL:
            dist.all_to_all_single(sizes, sizes.clone())
        else:  # gloo would abort if a buffer were too small
            sizes += 2
        received = torch.zeros(int(sizes.sum()))
        dist.all_to_all_single(received, sent.flatten(), sizes.tolist(), [sent.shape[1]] * 2)
        return sum(each[: len(flat)] for each in received.split(sizes.tolist()))

    return by_hand(total)


@advised("the same size, dtype, root and operation")
def other_roots(way):
    def total(flat):
        dist.all_reduce(flat)
        dist.broadcast(flat, 0 if way else dist.get_rank())
        return flat

    return by_hand(total)


@advised("in the same order")
def swapped(way):
    def total(flat):
        halves = flat.chunk(2)
        for at in (0, 1) if way or dist.get_rank() else (1, 0):
            if at:
                dist.all_reduce(halves[1])
            else:
                dist.all_reduce(halves[0])
        return flat

    return by_hand(total)


PATIENCE = datetime.timedelta(seconds=3)


@advised("process groups in the same order", marks=needs_groups)
def crossed_groups(way):
    groups = [dist.new_group(timeout=None if way else PATIENCE) for _ in range(2)]

    def total(flat):
        for at in (0, 1) if way or dist.get_rank() else (1, 0):
            dist.all_reduce(flat.chunk(2)[at], group=groups[at])
        return flat

    return by_hand(total)


@advised("new_group on every rank", marks=needs_groups)
def group_on_one_rank(way):
    group = dist.new_group(timeout=None if way else PATIENCE) if way or dist.get_rank() == 0 else None
    return train(DDP(Net(), process_group=group))


@advised("batch_isend_irecv")
def both_receive_first(way):
    def total(flat):
        theirs, peer = torch.empty_like(flat), 1 - dist.get_rank()
        if not way:
            dist.recv(theirs, peer)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, theirs, peer), dist.P2POp(dist.isend, flat, peer)]):
            work.wait()
        return flat + theirs

    return by_hand(total)


def faulty(_, job):
    return job(None)


def follow(rank, job, ways, folder):
    for at, way in enumerate(ways):
        torch.save([each.detach() for each in job(way).parameters()], folder / f"{at}.{rank}")


@pytest.mark.parametrize(("job", "ways", "reference"), JOBS)
def test_following_the_advice_mends_the_job(job, ways, reference, tmp_path):
    hangs = job in (uneven_inputs, other_roots, both_receive_first, group_on_one_rank)
    before = on_ranks(faulty, job, timeout=3 if hangs else 60)
    (told,) = before.findings + before.warnings
    assert [way for way in ways if way not in told["advice"]] == [], str(before)
    after = on_ranks(follow, job, ways, tmp_path)
    assert (after.findings, after.warnings, after.failure) == ([], [], None), str(after)
    for at, way in enumerate(ways):
        expected = [each.detach() for each in reference(way).parameters()]
        for rank in RANKS:
            torch.testing.assert_close(torch.load(tmp_path / f"{at}.{rank}"), expected)
