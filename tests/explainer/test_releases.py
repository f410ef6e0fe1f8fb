"""A finding names a release only if that release changes it. Run these on both sides of each range."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN, within
from repros.compat import torch_since
from repros.explainer.findings import describe
from repros.explainer.releases import RANGES
from repros.suite import catalog
from tests.explainer.marks import assert_quiet, fit, leaf, watch
from tests.explainer.ranks import on_ranks


def assert_range(finding, since=None, before=None):
    told = finding["releases"]
    assert (told["since"], told["before"], told["changed_in"]) == (since, before, since or before)
    assert f"torch {since or before}" in told["change"]
    assert f"releases {told['change']}" in " ".join(describe(finding).split())


def test_the_ranges_are_those_that_the_cases_declare():
    declared = {
        (each.case.name, fails.since, fails.before)
        for each in catalog.built_in()
        for variant in each.case.variants
        for fails in variant.fails
        if fails.finding and fails.package == "torch" and (fails.since or fails.before)
        if within(OLDEST_TORCH_TO_EXPLAIN, before=fails.before)
    }
    assert {(case, each.since, each.before) for case, ranges in RANGES.items() for each in ranges} == declared


class KeepsOnCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


class Scaled(nn.Linear):
    def __init__(self, way):
        super().__init__(2, 2)
        self.way = way
        self.register_buffer("scale", torch.ones(2))

    def forward(self, x):
        if self.way == "also written in place":
            self.scale.add_(x)
        else:
            self.scale = self.scale + x
        if self.way == "on ctx":
            return KeepsOnCtx.apply(super().forward(x), self.scale)
        if self.way == "under hooks":
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
                return super().forward(x) * self.scale
        return super().forward(x) * (self.scale.data if self.way == "through .data" else self.scale)


def two_forwards(rank, way):
    model, x = DistributedDataParallel(Scaled(way)), torch.full((2,), rank + 1.0)
    (model(x) + model(x)).sum().backward()


def test_the_buffer_that_ddp_rewrites():
    (finding,) = on_ranks(two_forwards, "plain").findings
    assert finding["silent"] == torch_since("2.12")
    assert_range(finding, **{"since" if finding["silent"] else "before": "2.12"})


@pytest.mark.parametrize("way", ["under hooks", "on ctx", "through .data", "also written in place"])
def test_a_buffer_that_fares_the_same_on_every_release(way):
    explanation = on_ranks(two_forwards, way)
    findings = explanation.findings + explanation.warnings
    assert {each["silent"] for each in findings} == {way != "also written in place"}
    assert {(each["case"], each["releases"]) for each in findings} == {("poseguider-batchnorm", None)}


def after_no_grad(part):
    layer, head, x = nn.Linear(4, 4), leaf(4), torch.ones(4, 4)

    def loss(_):
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                made = part(layer, x)
            return ((layer(x) if made is None else x @ made) * head).sum()

    fit([*layer.parameters(), head], loss)


def test_the_cache_of_autocast():
    explanation = watch(after_no_grad, lambda layer, x: (layer(x), None)[1])
    if torch_since("2.11"):
        assert_quiet(explanation)
    else:
        (finding,) = explanation.findings
        assert_range(finding, before="2.11")


@pytest.mark.parametrize("part", [lambda layer, x: layer(x).float(), lambda layer, _: layer.weight.bfloat16()])
def test_a_cast_of_the_jobs_own_is_not_the_cache(part):
    explanation = watch(after_no_grad, part)
    assert [(each["case"], each["releases"]) for each in explanation.findings + explanation.warnings] == [
        ("graph-cut", None)
    ]


def growing_cache(mask):
    cache = []

    def attend(x):
        cache.append(x)
        return (torch.cat(cache) + mask).sin()

    checkpoint(attend, leaf(3), use_reentrant=False).sum().backward()


def test_only_the_checkpoints_own_check_has_a_release():
    (checked,), (unchecked,) = (watch(growing_cache, mask).findings for mask in (0, torch.zeros(3)))
    assert_range(checked, since="2.1")
    assert (unchecked["case"], unchecked["releases"]) == (checked["case"], None)


def test_a_stored_finding_may_lack_the_field():
    (finding,) = watch(growing_cache, 0).findings
    del finding["releases"]
    assert "  releases " not in describe(finding)
