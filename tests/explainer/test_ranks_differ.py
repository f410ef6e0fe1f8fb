import contextlib
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.explainer.marks import Descent, assert_quiet, assert_told, fit, needs_groups
from tests.explainer.ranks import on_ranks

pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self):
        return self.loss()

    def loss(self):
        return self.layers(torch.randn(3, 4)).square().mean()


def bypassed(rank, since=0, linger=0):
    model = DistributedDataParallel(Net())
    fit(model.parameters(), lambda step: model() if step < since else model.module(), since + 3)  # CALLED
    time.sleep(linger)
    dist.barrier()


def by_another_method(rank):
    model = DistributedDataParallel(Net())
    fit(model.parameters(), lambda _: model.module.loss(), 1)  # CALLED
    dist.barrier()


def added(rank):
    model = DistributedDataParallel(Net())
    model.module.layers.append(nn.Linear(4, 4))  # ADDED
    fit(model.parameters(), lambda _: model())


def unfrozen(rank):
    net = Net()
    net.layers[1] = nn.Linear(4, 4).requires_grad_(False)  # ADDED
    model = DistributedDataParallel(net).requires_grad_(True)
    fit(model.parameters(), lambda _: model())


class Shared(Net):
    def forward(self):
        first, x = self.layers[0], torch.randn(3, 4)
        return self.layers[1](checkpoint(first, first(x), use_reentrant=True)).sum()  # CHECKPOINT


def accumulated_after_the_averaging(rank):
    model = DistributedDataParallel(Shared())
    fit(model.parameters(), lambda _: model())


def two_passes_after_one_forward(rank):
    model = DistributedDataParallel(Net())
    optimizer = Descent(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss = model()
        loss.backward(retain_graph=True)
        loss.backward()  # AGAIN
        optimizer.step()


def one_rank_skips_a_step(rank):
    model = DistributedDataParallel(Net())
    optimizer = Descent(model.parameters())
    for step in range(20):
        optimizer.zero_grad()
        model().backward()  # BACKWARD
        if (rank, step) == (1, 12):
            model.zero_grad()
        optimizer.step()


@pytest.mark.parametrize(
    ("program", "role", "step"),
    [
        (bypassed, "called", 0),
        (by_another_method, "called", 0),
        (added, "added", 0),
        (unfrozen, "added", 0),
        (two_passes_after_one_forward, "again", 0),
        (accumulated_after_the_averaging, "checkpoint", 0),
        (one_rank_skips_a_step, "backward", 12),
    ],
)
def test_the_first_step_and_the_cause(program, role, step):
    finding = assert_told(on_ranks(program), "ranks-differ", role)
    assert (finding["step"], finding["ranks"]) == (step, [0, 1])
    assert ".layers." in finding["parameters"][0]


def test_a_cause_that_begins_later():
    assert assert_told(on_ranks(bypassed, 9), "ranks-differ", "called")["step"] == 9


def test_across_machines_and_in_a_block_that_is_younger_than_the_group():
    assert_told(on_ranks(bypassed, 0, 1.5, far=True), "ranks-differ", "called")
    assert_told(on_ranks(bypassed, late=True), "ranks-differ", "called")


def one_runs_ahead(rank, slow):
    model = DistributedDataParallel(Net())
    time.sleep(1 if rank == slow else 0)
    fit(model.parameters(), lambda _: model.module())  # CALLED


@pytest.mark.parametrize("slow", [0, 1])
def test_a_rank_that_has_left_its_block_before_the_other_takes_a_step(slow):
    explanation = on_ranks(one_runs_ahead, slow, late=True)
    assert_told(explanation, "ranks-differ", "called")
    assert explanation.complete, str(explanation)


def local_sgd(rank, period=3, goes_round=False):
    model = DistributedDataParallel(Net())
    optimizer = Descent(model.parameters())
    for step in range(1, 9):
        optimizer.zero_grad()
        with model.no_sync():
            (model.module if goes_round else model)().backward()  # FORWARD
        optimizer.step()
        if step % period == 0:
            for each in model.parameters():
                dist.all_reduce(each.data.div_(2))
    dist.barrier()


def test_steps_under_no_sync_that_are_never_averaged_get_a_warning():
    assert_told(on_ranks(local_sgd, 100), "ranks-differ", "forward", warning=True)


def local_sgd_round_ddp(rank):
    local_sgd(rank, goes_round=True)


def local_sgd_by_hook(rank):
    model = DistributedDataParallel(Net())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    fit(model.parameters(), lambda _: model(), 6)


def accumulation(rank):
    model = DistributedDataParallel(Net())
    optimizer = Descent(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        for context in (model.no_sync(), contextlib.nullcontext()):
            with context:
                model().backward()
        optimizer.step()


def averaged_by_hand(rank):
    model = DistributedDataParallel(Net())
    optimizer = Descent(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model.module().backward()
        for each in model.parameters():
            dist.all_reduce(each.grad)
        optimizer.step()


def ignored(rank):
    net = Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["layers.1.weight", "layers.1.bias"])
    model = DistributedDataParallel(net)
    fit(model.parameters(), lambda _: model())


def tensor_parallel(rank):
    """Each rank holds a shard, and is a replica only within its own group."""
    groups = [dist.new_group([each]) for each in range(2)]
    model = DistributedDataParallel(Net(), process_group=groups[rank])
    fit(model.parameters(), lambda _: model())


def sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for _ in range(4):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()


def uneven_inputs(rank):
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        with Join([model]):
            for _ in range(2 + 3 * rank):
                optimizer.zero_grad()
                model().backward()
                optimizer.step()


SOUND = local_sgd, local_sgd_round_ddp, accumulation, averaged_by_hand, ignored, sharded_optimizer, uneven_inputs
IN_SUBGROUPS = [pytest.param(each, marks=needs_groups) for each in (local_sgd_by_hook, tensor_parallel)]


@pytest.mark.parametrize("program", [*SOUND, *IN_SUBGROUPS])
def test_sound(program):
    assert_quiet(on_ranks(program))


def nan_on_one_rank(rank):
    model = DistributedDataParallel(Net())
    fit(model.parameters(), lambda _: (model() - 100 * rank).sqrt())  # MADE


def test_a_nan_that_one_rank_makes_is_one_finding():
    assert assert_told(on_ranks(nan_on_one_rank), "non-finite", "made")["ranks"] == [0, 1]
