"""What a job does to its model after DDP was built, and DDP's error for it."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import repros
from repros import compat
from tests.explainer.marks import assert_quiet, assert_told, fit, watch


def frozen_by_a_call(net):
    net.body.requires_grad_(False)  # FROZEN


def frozen_by_assignment(net):
    for each in net.body.parameters():
        each.requires_grad = False  # FROZEN


def converted(net):
    net.body.half()  # CONVERTED
    net.body.float()


def converted_by_hand(net):
    for each in net.body.parameters():
        each.data = each.data.double()  # CONVERTED
    net.float()


def replaced(net):
    net.body = nn.Linear(net.body.in_features, net.body.out_features)  # REPLACED


@pytest.mark.parametrize("change", [frozen_by_a_call, frozen_by_assignment, converted, converted_by_hand, replaced])
def test_a_change_after_ddp_was_built(change, group):
    def program():
        model = DistributedDataParallel(nn.Sequential(OrderedDict(body=nn.Linear(2, 2), head=nn.Linear(2, 1))))
        change(model.module)
        fit(model.parameters(), lambda _: model(torch.ones(2)).sum())

    finding = assert_told(watch(program), "no-gradient", change.__name__.partition("_")[0])
    assert finding["parameters"] == ["Sequential.body.weight", "Sequential.body.bias"]


def test_changes_that_ddp_does_not_mind(group):
    def program():
        model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        model.requires_grad_(False).requires_grad_(True).to("cpu", torch.float32)
        nn.SyncBatchNorm.convert_sync_batchnorm(model).eval()  # it keeps the parameters
        fit(model.parameters(), lambda _: model(torch.randn(3, 2)).square().sum())

    assert_quiet(watch(program))


def test_parameters_are_patched_only_while_there_is_ddp_to_watch(group):
    def program():
        assert "__setattr__" not in vars(nn.Parameter)
        DistributedDataParallel(nn.Linear(2, 2))
        assert "__setattr__" in vars(nn.Parameter)

    watch(program)
    assert "__setattr__" not in vars(nn.Parameter)


def test_compiled_code_may_still_assign_to_a_parameter(group):
    def clear(model):
        for each in model.parameters():
            each.grad = None

    with repros.explain(quiet=True):
        model = DistributedDataParallel(nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        torch.compile(clear, backend="eager", fullgraph=compat.torch_since("2.3"))(model.module)
    assert model.module.weight.grad is None
