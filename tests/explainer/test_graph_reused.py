import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.explainer.marks import Descent, assert_quiet, assert_told, leaf, watch

ROLES = "made", "used", "used again", "freed", "backward"


def two_losses(retain=False):
    shared = leaf(3).exp()  # MADE
    one = shared.sin().sum()  # USED
    other = shared.cos().sum() * 0.5  # USED AGAIN
    one.backward(retain_graph=retain)  # FREED
    other.backward()  # BACKWARD


def a_carried_state():
    cell, state = nn.GRUCell(2, 2), torch.zeros(1, 2)
    for _ in range(2):
        state = cell(torch.ones(1, 2), state)  # MADE, USED AGAIN
        state.square().sum().backward()  # USED, FREED, BACKWARD


def a_saved_number():
    doubled = leaf(3) * 2  # MADE
    for _ in range(2):
        loss = doubled.sum()  # USED AGAIN
        loss.backward()  # FREED, BACKWARD


def grad_and_then_backward():
    x = leaf(3)
    shared = checkpoint(torch.exp, x, use_reentrant=False)  # MADE
    torch.autograd.grad(shared.sum(), x)  # USED, FREED
    shared.mean().backward()  # USED AGAIN, BACKWARD


@pytest.mark.parametrize("program", [two_losses, a_carried_state, a_saved_number, grad_and_then_backward])
def test_the_shared_part_and_both_passes_are_named(program):
    finding = assert_told(watch(program), "graph-reused", *ROLES)
    assert not finding["silent"]
    assert "retain_graph=True is right only" in finding["advice"]


@pytest.mark.usefixtures("long_job")
def test_it_needs_no_close_watch():
    def program():
        for _ in range(6):
            leaf(1).sum().backward()
        two_losses()

    assert_told(watch(program), "graph-reused", "made", "freed", "backward")


def test_a_deliberate_retain_graph_and_accumulation_are_sound():
    def program():
        model = nn.Linear(3, 1)
        optimizer = Descent(model.parameters())
        two_losses(retain=True)
        for _ in range(4):
            model(leaf(3)).sum().backward()
        optimizer.step()

    assert_quiet(watch(program))
