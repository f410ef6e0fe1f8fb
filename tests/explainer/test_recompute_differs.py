import itertools

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tests.explainer.marks import assert_quiet, assert_told, fit, leaf, watch

either_kind = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("average", torch.ones(4))
        self.is_again, self.table, self.past = False, None, []
        self.mask, self.generator = torch.ones(4), torch.Generator()

    def forward(self, x, way):
        return way(self, x.sin()).tanh()


def run(way, reentrant, steps=1, since=0, **options):
    block = Block()

    def loss(step):
        block.is_again, block.mask = False, torch.ones(4)
        out = checkpoint(block, leaf(3, 4), way, use_reentrant=reentrant, **options)  # CHECKPOINT
        if step >= since:
            block.is_again, block.mask = True, -torch.ones(4)
        return out.square().sum()

    fit(block.parameters(), loss, steps)


def other_weights(block, x):
    return (block.other if block.is_again else block.one)(x)  # DIFFERS


def other_number(block, x):
    return block.one(x) * (0.5 if block.is_again else 1.0)  # DIFFERS


def other_branch(block, x):
    return block.one(x.cos() if block.is_again else x.exp())  # DIFFERS


def an_extra_operator(block, x):
    if block.is_again:
        x = x.exp()  # DIFFERS
    return block.one(x)


def other_mask(block, x):
    return block.one(x * block.mask)  # DIFFERS


def own_generator(block, x):
    noise = torch.rand(3, 4, generator=block.generator)  # DIFFERS
    return block.one(x + noise)


def growing_cache(block, x):
    block.past.append(x)
    keys = torch.cat(block.past)  # DIFFERS
    return block.one(x @ keys.t() @ keys / 9)


def updated_in_place(block, x):
    block.average.lerp_(x.detach().mean(0), 0.1)  # DIFFERS
    return block.one(x)


def updated_by_assignment(block, x):
    block.average = block.average + 1  # DIFFERS
    return block.one(x)


@either_kind
@pytest.mark.parametrize(
    "way",
    [
        *(other_weights, other_number, other_branch, an_extra_operator, other_mask, own_generator, growing_cache),
        *(updated_in_place, updated_by_assignment),
    ],
)
def test_the_first_line_that_differs_is_named(way, reentrant):
    assert_told(watch(run, way, reentrant), "recompute-differs", "differs", "checkpoint")


@either_kind
def test_dropout_without_its_random_state(reentrant):
    def way(block, x):
        return block.one(nn.functional.dropout(x))  # DIFFERS

    explanation = watch(lambda: run(way, reentrant, preserve_rng_state=False))
    assert "preserve_rng_state" in assert_told(explanation, "recompute-differs", "differs")["advice"]


@pytest.mark.usefixtures("long_job")
def test_an_error_in_a_later_step_gives_the_flag_that_finds_its_cause():
    finding = assert_told(watch(run, an_extra_operator, False, 9, 6), "recompute-differs", "checkpoint")
    assert "`--closely 6`" in finding["advice"]
    assert_told(watch(run, an_extra_operator, False, 9, 6, closely="all"), "recompute-differs", "differs")


@either_kind
@pytest.mark.parametrize("momentum", [0.1, 0.01, None, 1 - 0.9**0.5])
def test_running_statistics_get_a_warning_unless_two_updates_are_allowed_for(momentum, reentrant):
    def program():
        layers = nn.Sequential(nn.BatchNorm1d(4, momentum=momentum), nn.BatchNorm1d(4, momentum=momentum))
        checkpoint(layers, leaf(3, 4), use_reentrant=reentrant).sum().backward()  # DIFFERS

    if momentum in (0.1, 0.01):
        warning = assert_told(watch(program), "recompute-differs", "differs", warning=True)
        assert "Sequential.0.running_mean" in warning["cause"]
    else:
        assert_quiet(watch(program))


def rounding(block, x):
    y = block.one(x)
    return y * (1 + 2e-7 * block.is_again)


def dropout(block, x):
    return block.one(nn.functional.dropout(x))


def a_table_made_once(block, x):
    if block.table is None:
        block.table = torch.arange(4.0).cos()
    return block.one(x + block.table)


def logging_only_once(block, x):
    if not block.is_again:
        block.past.append(x.detach().norm())
    return block.one(x)


def updated_only_once(block, x):
    if not block.is_again:
        block.average.add_(1)
    return block.one(x)


def the_same_value_twice(block, x):
    block.average.copy_(x.detach().mean(0))
    return block.one(x)


def under_autocast(block, x):
    with torch.autocast("cpu", torch.bfloat16):
        return block.one(block.one(x)).float()


SOUND = rounding, dropout, a_table_made_once, logging_only_once, updated_only_once, the_same_value_twice, under_autocast


@either_kind
@pytest.mark.parametrize("way", SOUND)
def test_sound(way, reentrant):
    assert_quiet(watch(run, way, reentrant, 3))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([True, False], repeat=2)))
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested_checkpoints_are_sound(outer, inner):
    def way(block, x):
        return block.other(checkpoint(dropout, block, x, use_reentrant=inner))

    assert_quiet(watch(run, way, outer, 3))


def test_a_function_that_is_compiled_in_its_first_run_is_sound():
    torch._dynamo.reset()
    layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    compiled = torch.compile(layers, backend="aot_eager")
    explanation = watch(fit, layers.parameters(), lambda _: checkpoint(compiled, leaf(3, 4), use_reentrant=True).sum())
    assert (explanation.findings, explanation.warnings, explanation.failure) == ([], [], None), str(explanation)


def test_a_layer_that_is_gone_by_the_end_of_the_step_still_gets_its_warning():
    explanation = watch(lambda: checkpoint(nn.BatchNorm1d(2), leaf(4, 2), use_reentrant=False).sum().backward())
    assert [each["case"] for each in explanation.warnings] == ["batchnorm-stats-twice"]


def with_dropout(reentrant, steps, autocast=False):
    layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))

    def loss(step):
        def block(x):
            return layers(nn.functional.dropout(x, 0.5 * (step in steps)))  # DIFFERS

        with torch.autocast("cpu", enabled=autocast):
            return checkpoint(block, leaf(4, 16), use_reentrant=reentrant, preserve_rng_state=False).sum()

    fit(layers.parameters(), loss, 12)


@either_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_a_difference_that_starts_late_asks_for_a_close_watch(reentrant, autocast, long_job):
    explanation = watch(with_dropout, reentrant, range(6, 12), autocast)
    assert (assert_told(explanation, "recompute-differs", "differs")["step"], explanation.notes) == (7, [])


@either_kind
def test_one_that_has_gone_by_then_is_a_note_with_its_step(reentrant, long_job):
    explanation = watch(with_dropout, reentrant, [6])
    assert explanation.findings == []
    assert ["`--closely 6`" in note for note in explanation.notes] == [True]
    assert_told(watch(with_dropout, reentrant, [6], closely="6"), "recompute-differs", "differs")


@either_kind
@pytest.mark.parametrize("way", SOUND)
def test_sound_in_a_long_job(way, reentrant, long_job):
    assert_quiet(watch(run, way, reentrant, 6))


@either_kind
def test_the_checkpoints_of_one_line_take_turns(reentrant, long_job):
    weight = leaf(16)

    def block(x, rate):
        return nn.functional.dropout(x * weight, rate).sin()  # DIFFERS

    def loss(step):
        x = leaf(16)
        for rate in (0, 0, 0.5 * (step > 4), 0):
            x = checkpoint(block, x, rate, use_reentrant=reentrant, preserve_rng_state=False)
        return x.sum()

    assert_told(watch(fit, [weight], loss, 10), "recompute-differs", "differs")


def under_hooks(unpack, way, reentrant):
    with saved_tensors_hooks(torch.Tensor.detach, unpack):
        run(way, reentrant, 2)


@either_kind
def test_under_hooks_that_give_the_same_values_back(reentrant):
    assert_told(watch(under_hooks, torch.clone, other_number, reentrant), "recompute-differs", "differs")
    assert_quiet(watch(under_hooks, torch.clone, a_table_made_once, reentrant))


@either_kind
def test_hooks_that_compress_get_a_note(reentrant):
    explanation = watch(under_hooks, lambda saved: saved.round(decimals=1), a_table_made_once, reentrant)
    assert (explanation.findings, explanation.warnings) == ([], [])
    assert ["compress" in note for note in explanation.notes] == [True]


def attend(x, keys):
    return (x @ keys.t()).softmax(-1) @ keys


def appended(block, x, cache):
    cache.setdefault("keys", []).append(block.one(x))
    return attend(x, torch.cat(cache["keys"]))  # DIFFERS


def joined(block, x, cache):
    keys = block.one(x)
    if cache:
        keys = torch.cat([cache["keys"], keys])  # DIFFERS
    cache["keys"] = keys.detach()
    return attend(x, keys)


def the_first_is_kept(block, x, cache):
    keys = cache.setdefault("keys", block.one(x))
    return block.other(x) * keys  # DIFFERS


def made_once_a_step(block, x, cache):
    if not cache:
        cache["weight"] = block.one.weight * 2
    return block.one(x) @ cache["weight"]  # DIFFERS


def a_rotary_table(block, x, cache):
    def turned(values):
        return values.cos()

    if not cache:
        cache["table"] = turned(torch.arange(4).to(x) + torch.ones_like(x))
    return block.one(turned(x) * cache["table"])


def a_mask(block, x, cache):
    if not cache:
        cache["mask"] = (x > 0).float()
    return block.one(x * cache["mask"])


def a_detached_scale(block, x, cache):
    hidden = block.one(x)
    return hidden / cache.setdefault("scale", hidden.detach().abs().max()) + cache.setdefault("first", hidden.detach())


def only_logged(block, x, cache):
    cache.setdefault("all", []).append(hidden := block.one(x))
    cache["mean"] = torch.cat(cache["all"]).mean()
    return hidden


def calibrated_once(block, x, cache):
    if block.table is None:
        with torch.no_grad():
            block.table = block.one(x).std()
    return block.one(x) / block.table


def with_a_cache(way):
    block = Block()
    fit(block.parameters(), lambda _: checkpoint(way, block, leaf(3, 4), {}, use_reentrant=True).square().sum())


@pytest.mark.parametrize("way", [appended, joined, the_first_is_kept, made_once_a_step])
def test_a_cache_that_loses_a_gradient_though_the_outputs_agree(way):
    told = assert_told(watch(with_a_cache, way), "recompute-differs", "differs", warning=way is made_once_a_step)
    assert "no history" in told["cause"]


@pytest.mark.parametrize("way", [a_rotary_table, a_mask, a_detached_scale, only_logged, calibrated_once])
def test_sound_caches(way):
    assert_quiet(watch(with_a_cache, way))
