"""Advice for a line that was not seen. A job is given None, and then the advice, and returns its explanation."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

from tests.explainer import ranks
from tests.explainer.advice.rows import X, linear, rerun
from tests.explainer.advice.writes import through_numpy
from tests.explainer.marks import fit, leaf, watch
from tests.explainer.ranks import on_ranks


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


@rerun("non-finite", "made", "run it without torch.compile", [pytest.mark.slow, pytest.mark.sweep])
def compiled_backward(told):
    weight, loss = leaf(3), root if told else torch.compile(root)
    return watch(fit, [weight], lambda _: loss(weight), closely="all")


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
