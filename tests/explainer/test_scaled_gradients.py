import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.explainer.marks import Descent, assert_quiet, assert_told, needs_scaler, watch

pytestmark = needs_scaler


def train(clip, unscale=False, scale=1024.0, since=0):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizers = [Descent(each.parameters()) for each in model]
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=bool(scale))
    for step in range(since + 2):
        model.zero_grad()
        scaler.scale(model(torch.ones(2, 4)).sum()).backward()
        scaler.step(optimizers[0])
        if unscale:
            scaler.unscale_(optimizers[1])
        if step >= since:
            clip(list(model[1].parameters()), scaler)
        scaler.step(optimizers[1])
        scaler.update()


def by_hand(parameters, _):
    norm = torch.stack([each.grad.norm() for each in parameters]).norm()
    for each in parameters:
        each.grad.mul_(min(1.0, 0.1 / norm.item()))  # CLIPPED


CLIPS = {
    "norm": lambda parameters, _: clip_grad_norm_(parameters, 1.0),  # CLIPPED
    "norm, foreach": lambda parameters, _: clip_grad_norm_(parameters, 1.0, foreach=True),  # CLIPPED
    "value": lambda parameters, _: clip_grad_value_(parameters, 0.5),  # CLIPPED
    "clamp": lambda parameters, _: [each.grad.data.clamp_(-1, 1) for each in parameters],  # CLIPPED
}


@pytest.mark.parametrize("since", [0, 10])
@pytest.mark.parametrize("name", CLIPS)
def test_the_clipping_is_named(name, since):
    finding = assert_told(watch(train, CLIPS[name], False, 1024.0, since), "scaled-gradients", "clipped")
    assert "1024 times" in finding["cause"]


def test_clipping_by_hand_is_a_warning():
    assert_told(watch(train, by_hand), "scaled-gradients", "clipped", warning=True)


@pytest.mark.parametrize("clip", [*CLIPS.values(), by_hand])
def test_after_unscaling_or_with_no_scale_it_is_sound(clip):
    assert_quiet(watch(train, clip, True))
    assert_quiet(watch(train, clip, False, 1.0))
    assert_quiet(watch(train, clip, False, 0))


@pytest.mark.parametrize(
    "sound",
    [
        lambda parameters, scaler: clip_grad_norm_(parameters, 0.01 * scaler.get_scale()),
        lambda parameters, _: clip_grad_norm_(parameters, math.inf),
        lambda parameters, _: [each.grad.mul_(0.5) for each in parameters],
    ],
    ids=["a scaled limit", "only measuring", "averaging"],
)
def test_sound(sound):
    assert_quiet(watch(train, sound))
