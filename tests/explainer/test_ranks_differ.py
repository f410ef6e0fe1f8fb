import contextlib
import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import repros
from repros.explainer.detectors.ranks_differ import checksums
from tests.explainer import ranks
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


def train(model, loss=None, steps=4, after=lambda _: None, optimizer=None):
    optimizer = optimizer or Descent(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        (loss(step) if loss else model()).backward()  # BACKWARD
        optimizer.step()
        after(step)


def average(model):
    for each in model.parameters():
        dist.all_reduce(each.data.div_(dist.get_world_size()))


def copy_from_rank_0(model):
    for each in model.parameters():
        dist.broadcast(each.data, 0)


def bypassed(rank, since=0):
    model = DistributedDataParallel(Net())
    fit(model.parameters(), lambda step: model() if step < since else model.module(), since + 3)  # CALLED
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
    net.layers[1] = nn.Linear(4, 4).requires_grad_(False)
    model = DistributedDataParallel(net)
    model.requires_grad_(True)  # UNFROZEN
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


def under_a_hook(rank):
    model = DistributedDataParallel(Net())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, lambda _: model.module())  # CALLED


def by_a_hook(rank):
    def keep(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model = DistributedDataParallel(Net())
    model.register_comm_hook(None, keep)  # HOOK
    train(model)


def only_rank_0_steps(rank, steps=5, since=0, then=lambda _: None):
    model = DistributedDataParallel(Net())
    optimizer = Descent(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        model().backward()
        if rank == 0 or step < since:
            optimizer.step()  # STEP
        then(model)


def one_rank_stops_stepping(rank):
    only_rank_0_steps(rank, 12, 9)


def after_a_copy(rank):
    model = DistributedDataParallel(Net())
    train(model, lambda _: model.module(), 2)  # CALLED
    copy_from_rank_0(model)
    train(model)


def after_an_average(rank):
    model = DistributedDataParallel(Net())
    train(model, lambda _: model.module(), 12, lambda step: step == 1 and average(model))  # CALLED


class Adapted(Net):
    def __init__(self):
        super().__init__()
        self.layers[0].requires_grad_(False)


def wraps_only_the_adapters(rank):
    net = Adapted()
    adapters = DistributedDataParallel(nn.ModuleList([net.layers[1]]))
    train(adapters, lambda _: net())  # CALLED


def converted(rank):
    model = DistributedDataParallel(Net())
    model.double()  # CONVERTED
    model.float()
    train(model)


def loaded_by_assignment(rank):
    model = DistributedDataParallel(Net())
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)  # ADDED
    train(model)


def no_sync_comes_last(rank):
    model = DistributedDataParallel(Net())

    def loss(_):
        model().backward()
        with model.no_sync():
            return model()  # FORWARD

    train(model, loss)


def by_autograd_grad(rank):
    model = DistributedDataParallel(Net())
    parameters, optimizer = list(model.parameters()), Descent(model.parameters())
    for _ in range(3):
        gradients = torch.autograd.grad(model(), parameters)  # GRAD
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = gradient
        optimizer.step()


def in_the_last_step(rank):
    model = DistributedDataParallel(Net())
    train(model, after=lambda step: (rank, step) == (1, 2) and model.module.layers[0].bias.data.add_(1))


@pytest.mark.parametrize(
    ("program", "role", "step"),
    [
        (bypassed, "called", 0),
        (by_another_method, "called", 0),
        (added, "added", 0),
        (unfrozen, "unfrozen", 0),
        (two_passes_after_one_forward, "again", 0),
        (accumulated_after_the_averaging, "checkpoint", 0),
        (one_rank_skips_a_step, "backward", 12),
        (under_a_hook, "called", 0),
        (by_a_hook, "hook", 0),
        (one_rank_stops_stepping, "step", 9),
        (after_a_copy, "called", 0),
        (after_an_average, "called", 2),
        (wraps_only_the_adapters, "called", 0),
        (converted, "converted", 0),
        (loaded_by_assignment, "added", 0),
        (no_sync_comes_last, "forward", 0),
        (by_autograd_grad, "grad", 0),
        (in_the_last_step, "backward", 3),
    ],
)
def test_the_first_step_and_the_cause(program, role, step):
    finding = assert_told(on_ranks(program), "ranks-differ", role)
    assert (finding["step"], finding["ranks"]) == (step, [0, 1])
    assert ".layers." in finding["parameters"][0]


def freed_before_the_other_rank_steps(rank):
    net = Adapted()
    adapters = DistributedDataParallel(nn.ModuleList([net.layers[1]]))
    time.sleep(rank)
    train(adapters, lambda _, own=net: own())
    del net, adapters
    gc.collect()
    dist.barrier()


def test_parameters_keep_their_names_once_the_model_is_freed():
    finding = assert_told(on_ranks(freed_before_the_other_rank_steps), "ranks-differ")
    assert finding["parameters"] == ["Adapted.layers.1.weight", "Adapted.layers.1.bias"]


def test_a_rank_that_never_steps():
    explanation = on_ranks(only_rank_0_steps)
    assert assert_told(explanation, "ranks-differ", "step")["step"] == 0


def a_few_rows(rank, goes_round, in_turns, steps):
    checksums._AT_ONCE = 0 if in_turns else checksums._AT_ONCE
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(3000, 64), nn.Linear(64, 1).requires_grad_(False)))

    def edit(step):
        model.module[0].weight.data[1, 0] += 1e-3 * rank * (step == 1 and not goes_round)

    call = model.module if goes_round else model
    train(model, lambda _: call(torch.randint(2, 9, (4,))).sum(), steps, edit)
    return model


@pytest.mark.parametrize("args", [(True, False, 1), (False, False, 4), (False, True, 4), (True, True, 9)], ids=str)
def test_a_difference_in_a_few_elements(args):
    assert assert_told(on_ranks(a_few_rows, *args), "ranks-differ")["parameters"] == ["Sequential.0.weight"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("length", [3, 4096, 4097])
def test_checksums_go_by_values_and_miss_no_element(dtype, length):
    def sums(tensor):
        return checksums.packed(torch.cat([each.float() for each in checksums.of([tensor], None)]).tolist())

    weight = torch.randn(length, dtype=dtype)
    assert checksums.changed(sums(weight), sums(torch.cat([weight[:1], weight])[1:])) == []
    for at in (0, 1, length - 1):
        other = weight.clone()
        other[at] *= -1
        assert checksums.changed(sums(weight), sums(other)) == [0]


def a_frozen_layer_is_loaded_on_one_rank(rank):
    model = DistributedDataParallel(Adapted())
    model.module.layers[0].bias.add_(rank)
    train(model)


def one_rank_trains_on(rank):
    model = DistributedDataParallel(Net())
    train(model)
    train(model, lambda _: model.module(), 2 * rank)


@pytest.mark.parametrize(
    ("program", "words"), [(a_frozen_layer_is_loaded_on_one_rank, "frozen"), (one_rank_trains_on, "went on training")]
)
def test_what_may_be_meant_gets_a_warning(program, words):
    assert words in assert_told(on_ranks(program), "ranks-differ", warning=True)["cause"]


def a_head_outside_ddp(rank):
    model, head = DistributedDataParallel(Net()), nn.PReLU()
    fit([*model.parameters(), *head.parameters()], lambda _: head(-model()))


def a_layer_on_one_rank(rank):
    model = DistributedDataParallel(Net())
    model.module.layers.append(nn.Linear(4, 4) if rank else nn.Identity())
    train(model)


@pytest.mark.parametrize(
    ("program", "words"), [(a_head_outside_ddp, "PReLU.weight"), (a_layer_on_one_rank, "different parameters")]
)
def test_what_is_not_compared_gets_a_note(program, words):
    explanation = on_ranks(program)
    assert (explanation.findings, explanation.warnings) == ([], [])
    assert {words in note for note in explanation.notes} == {True}


def older_than_the_block(rank, model):
    train(model, lambda _: model.module())  # CALLED


def wrapped():
    return DistributedDataParallel(Net())


def test_a_model_that_is_older_than_the_block_and_is_never_called():
    assert_told(on_ranks(older_than_the_block, late=wrapped), "ranks-differ", "called")


def apart_for_long(rank):
    model = DistributedDataParallel(Net())
    train(model, lambda _: model.module(), 110, lambda _: dist.barrier())
    if ranks.own_explanation.findings or not ranks.own_explanation.warnings:
        raise RuntimeError


def test_a_long_job_is_warned_before_its_end():
    explanation = on_ranks(apart_for_long)
    assert (assert_told(explanation, "ranks-differ")["step"], explanation.failure) == (0, None)


def test_a_cause_that_begins_later():
    assert assert_told(on_ranks(bypassed, 9), "ranks-differ", "called")["step"] == 9


def test_across_machines_and_in_a_block_that_is_younger_than_the_group():
    assert_told(on_ranks(bypassed, far=True, tcp=True), "ranks-differ", "called")
    assert_told(on_ranks(bypassed, late=True), "ranks-differ", "called")


def a_block_on_rank_0():
    if dist.get_rank() == 0:
        with repros.explain(quiet=True):
            pass


def bypassed_afterwards(rank, _):
    return bypassed(rank)


def test_a_rank_may_have_had_a_block_of_its_own_before():
    assert_told(on_ranks(bypassed_afterwards, late=a_block_on_rank_0), "ranks-differ", "called")


def once(rank):
    model = DistributedDataParallel(Net())
    train(model, lambda step: model() if step != 5 else model.module(), 14)  # CALLED


def test_across_machines_the_last_steps_count_and_a_cause_is_kept_until_they_are_heard_of():
    explanation = on_ranks(once, far=True, tcp=True, size=3)
    assert (assert_told(explanation, "ranks-differ", "called")["step"], explanation.notes) == (5, [])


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


def post_local_sgd(rank, period=3, steps=30):
    model = DistributedDataParallel(Net())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = PeriodicModelAverager(period, warmup_steps=2)
    train(model, steps=steps, after=lambda _: averager.average_parameters(model.parameters()))


@needs_groups
def test_post_local_sgd_that_never_averages_gets_a_warning():
    assert "post-local" in assert_told(on_ranks(post_local_sgd, 100, 12), "ranks-differ", warning=True)["cause"]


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


def compressed(rank):
    half, low_rank = DistributedDataParallel(Net()), DistributedDataParallel(Net())
    half.register_comm_hook(None, default_hooks.fp16_compress_hook)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    low_rank.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(half)
    train(low_rank, steps=6)


def averaged_rarely(rank):
    """The ranks drift apart in time between the averages, and the last comes after the last step."""
    for steps in (6, 40):
        model = DistributedDataParallel(Net())
        train(model, lambda _, own=model: own.module(), steps, lambda at, own=model: at % 15 == 14 and average(own))
        average(model)


def rank_0_steps_and_sends_the_result(rank):
    only_rank_0_steps(rank, then=copy_from_rank_0)


def rank_0_evaluates_and_exports(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), broadcast_buffers=False)

    def evaluate(_):
        kept = {name: each.clone() for name, each in model.state_dict().items()}
        with torch.no_grad():
            model.module[0].weight.mul_(0.5)  # as an average of the weights would
            model.module(torch.randn(3, 4))
        model.load_state_dict(kept)

    train(model, lambda _: model(torch.randn(3, 4)).square().sum(), after=lambda step: rank or evaluate(step))
    if rank == 0:
        model.module[0].weight.data.mul_(0.5)
    return model


def noise_that_is_taken_off_again(rank):
    """That leaves differences of rounding."""
    model = DistributedDataParallel(nn.Linear(64, 64))
    optimizer = Descent(model.parameters())
    for _ in range(25):
        optimizer.zero_grad()
        model.module.weight.data += (noise := 0.01 * torch.randn(64, 64))
        model(torch.randn(64)).square().mean().backward()
        model.module.weight.data -= noise
        optimizer.step()


def two_models_in_turn(rank):
    maker, critic = DistributedDataParallel(Net()), DistributedDataParallel(nn.PReLU())
    optimizers = Descent(maker.parameters()), Descent(critic.parameters())
    for _ in range(4):
        made = maker()
        critic.requires_grad_(True).zero_grad()
        critic(-made.detach()).backward()
        optimizers[1].step()
        maker.zero_grad()
        critic.module.requires_grad_(False)(-made).backward()
        optimizers[0].step()


SOUND = [
    *(local_sgd, local_sgd_round_ddp, accumulation, averaged_by_hand, ignored, sharded_optimizer, uneven_inputs),
    *(compressed, averaged_rarely, rank_0_steps_and_sends_the_result, rank_0_evaluates_and_exports),
    *(noise_that_is_taken_off_again, two_models_in_turn),
]
IN_SUBGROUPS = [pytest.param(each, marks=needs_groups) for each in (post_local_sgd, tensor_parallel)]


@pytest.mark.parametrize("program", [*SOUND, *IN_SUBGROUPS])
def test_sound(program):
    assert_quiet(on_ranks(program))


def nan_on_one_rank(rank):
    model = DistributedDataParallel(Net())
    fit(model.parameters(), lambda _: (model() - 100 * rank).sqrt())  # MADE


def test_a_nan_that_one_rank_makes_is_one_finding():
    assert assert_told(on_ranks(nan_on_one_rank), "non-finite", "made")["ranks"] == [0, 1]
