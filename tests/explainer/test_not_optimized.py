import copy

import pytest
import torch
from torch import nn

from tests.explainer.marks import Descent, assert_quiet, assert_told, watch


def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def train(change, at=0):
    model = build()
    optimizer = Descent(model.parameters())  # BUILT
    for step in range(at + 3):
        if step == at:
            model = change(model, optimizer) or model
        model.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()  # STEP


def new_head(model, _):
    model[1] = nn.Linear(4, 3)  # REPLACED


def deeper_head(model, _):
    model[1] = nn.Sequential(nn.Linear(4, 3))  # REPLACED


def new_weight(model, _):
    model[1].weight = nn.Parameter(model[1].weight.detach() * 2)  # REPLACED


def assigned(model, _):
    model.load_state_dict(build().state_dict(), assign=True)  # REPLACED


@pytest.mark.parametrize("at", [0, 8])
@pytest.mark.parametrize(
    ("change", "name"),
    [(new_head, "1.weight"), (deeper_head, "1.0.weight"), (new_weight, "1.weight"), (assigned, "0.weight")],
)
def test_the_replacement_the_step_and_the_new_name(change, name, at):
    finding = assert_told(watch(train, change, at), "not-optimized", "replaced", "step", "built")
    assert (finding["parameters"][0], finding["step"]) == (f"Sequential.{name}", at)


def test_a_model_that_is_copied():
    finding = assert_told(watch(train, lambda model, _: copy.deepcopy(model)), "not-optimized", "step", "built")
    assert len(finding["parameters"]) == 4


def given_to_the_optimizer(model, optimizer):
    new_head(model, optimizer)
    optimizer.param_groups[0]["params"] += model[1].parameters()


def wrapped(model, _):
    model[1] = nn.Sequential(model[1], nn.Tanh())


def replaced_by_a_frozen_one(model, _):
    model[1] = nn.Linear(4, 3).requires_grad_(False)


@pytest.mark.parametrize(
    "change", [given_to_the_optimizer, wrapped, replaced_by_a_frozen_one, lambda model, _: model.float()]
)
def test_sound(change):
    assert_quiet(watch(train, change))


def test_a_weight_that_stands_in_for_one_pass_is_sound():
    def program():
        model = build()
        optimizer, weight = Descent(model.parameters()), model[0].weight
        for _ in range(3):
            model[0].weight = nn.Parameter(weight.detach() + 0.1)
            model(torch.ones(4)).sum().backward()
            weight.grad = model[0].weight.grad
            optimizer.step()
            model[0].weight = weight
            optimizer.zero_grad()

    assert_quiet(watch(program))


def test_master_weights_are_sound():
    def program():
        model = build()
        masters = [each.detach().clone().requires_grad_() for each in model.parameters()]
        optimizer = Descent(masters)
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            for master, each in zip(masters, model.parameters(), strict=True):
                master.grad = each.grad
            optimizer.step()

    assert_quiet(watch(program))
