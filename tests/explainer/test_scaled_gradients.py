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


def norm_of(parameters):
    return torch.stack([each.grad.norm() for each in parameters]).norm()


def out_of_place(parameters, _):
    factor = (0.37123 / norm_of(parameters)).clamp(max=1)
    for each in parameters:
        each.grad = each.grad * factor  # CLIPPED


def then_averaged(parameters, _):
    for each in parameters:
        each.grad /= each.grad.norm() + 1e-6  # CLIPPED
        each.grad /= 3


def clamped_and_copied(parameters, _):
    for each in parameters:
        each.grad.copy_(torch.clamp(each.grad, min=-2, max=2))  # CLIPPED


def on_new_data(clip=None, hook=None, steps=4):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer, scaler = Descent(model.parameters()), torch.amp.GradScaler("cpu")
    for _ in range(steps):
        optimizer.zero_grad()
        hidden = model[0](torch.randn(2, 4))
        handles = hook(model, hidden, scaler) if hook else []
        scaler.scale(model[1](hidden).square().mean() / 100).backward()
        for each in handles:
            each.remove()
        if clip:
            clip(list(model.parameters()), scaler)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("clip", [by_hand, out_of_place, then_averaged, clamped_and_copied])
def test_clipping_by_hand_is_known_by_its_result(clip):
    assert_told(watch(on_new_data, clip), "scaled-gradients", "clipped")


def test_by_hand_on_the_same_data_and_in_one_step():
    assert_told(watch(train, by_hand), "scaled-gradients", "clipped")
    assert_told(watch(on_new_data, by_hand, None, 1), "scaled-gradients", "clipped", warning=True)


def on_weights(hook):
    return lambda model, *_: [each.register_hook(hook) for each in model.parameters()]


def clamp_in_place(parameter):
    parameter.grad.clamp_(-1, 1)  # CLIPPED


HOOKS = {
    "clamp": on_weights(lambda gradient: gradient.clamp(-1, 1)),  # CLIPPED
    "norm": on_weights(lambda gradient: gradient / gradient.norm()),  # CLIPPED
    "activation": lambda _, hidden, __: [hidden.register_hook(lambda each: each.clamp(-1, 1))],  # CLIPPED
    "accumulated": lambda model, *_: [model[0].weight.register_post_accumulate_grad_hook(clamp_in_place)],
}


@pytest.mark.parametrize("name", HOOKS)
def test_clipping_in_a_hook(name):
    assert "get_scale" in assert_told(watch(on_new_data, None, HOOKS[name]), "scaled-gradients", "clipped")["advice"]


def logged_and_averaged(parameters, _):
    assert norm_of(parameters).item() > 0
    tokens = int(torch.randint(100, 200, ()))
    for each in parameters:
        each.grad.mul_(1 / tokens)


def with_a_scaled_limit(_, hidden, scaler):
    return [hidden.register_hook(lambda each: each.clamp(-0.002 * scaler.get_scale(), 0.002 * scaler.get_scale()))]


@pytest.mark.parametrize(
    ("clip", "hook"),
    [
        (logged_and_averaged, None),
        (None, on_weights(lambda gradient: gradient * -0.5)),
        (None, on_weights(lambda gradient: gradient.clamp(-1e30, 1e30))),
        (None, with_a_scaled_limit),
    ],
)
def test_other_work_on_gradients_is_sound(clip, hook):
    assert_quiet(watch(on_new_data, clip, hook))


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


def test_a_hook_that_clamps_something_from_the_forward_is_sound():
    def hook(_, hidden, __):
        kept = hidden.detach() * 100
        return [hidden.register_hook(lambda each: each * kept.clamp(-1, 1))]

    assert_quiet(watch(on_new_data, None, hook))


def test_clipping_of_one_layer_and_of_each_row():
    def by_row(parameters, _):
        gradient = parameters[0].grad
        gradient.copy_(gradient * (parameters[0].detach().norm(dim=1) / gradient.norm(dim=1) / 100)[:, None])  # CLIPPED

    assert_told(watch(on_new_data, lambda each, _: by_hand(each[:2], None)), "scaled-gradients", "clipped")
    assert_told(watch(on_new_data, by_row), "scaled-gradients", "clipped", warning=True)
