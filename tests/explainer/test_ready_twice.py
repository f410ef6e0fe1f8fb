import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.explainer.marks import assert_quiet, assert_told, fit, watch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

    def forward(self, way):
        return way(self.block, self.stem(torch.ones(4))).sum()


def once(block, x):
    return checkpoint(block, x, use_reentrant=True)  # CHECKPOINT


def twice(block, x):
    x = once(block, x)
    return checkpoint(block, x, use_reentrant=True)  # CHECKPOINT


def and_plainly(block, x):
    return block(once(block, x))  # USED


def train(way, since=0, outside=False, **options):
    model = DistributedDataParallel(Model(), **options)

    def loss(step):
        loss = model(way if step >= since else once)
        return loss + model.module.block.weight.square().sum() if outside else loss  # USED

    fit(model.parameters(), loss, since + 2)


@pytest.mark.parametrize(
    ("way", "options", "roles", "words"),
    [
        (twice, {}, ["checkpoint", "checkpoint"], "accumulates again"),
        (and_plainly, {}, ["checkpoint", "used"], "accumulates again"),
        (once, {"outside": True}, ["checkpoint", "used"], "accumulates again"),
        (once, {"find_unused_parameters": True}, ["checkpoint"], "hides its parameters"),
        (lambda _, x: x, {"find_unused_parameters": True, "outside": True}, ["used"], "outside that forward"),
        (twice, {"since": 6}, ["checkpoint"], "accumulates again"),
    ],
)
@pytest.mark.usefixtures("long_job")
def test_the_uses_are_named(way, options, roles, words, group):
    finding = assert_told(watch(lambda: train(way, **options)), "ready-twice", *roles)
    assert finding["parameters"] == ["Model.block.weight"]
    assert words in finding["cause"]
    assert ("`--closely 6`" in finding["advice"]) == ("since" in options)


@pytest.mark.parametrize(("way", "options"), [(once, {}), (twice, {"static_graph": True})])
def test_sound(way, options, group):
    assert_quiet(watch(lambda: train(way, **options)))
