"""The table of advice, and what its jobs share.

A job takes `how`: "fault", "reference", or the name of an alternative, whose row quotes the advice. A `harmful`
alternative is one that the advice rules out for this job. It must miss the reference, which shows that a miss is seen.
"""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.explainer.marks import Descent

X = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3).sin()


class Row(NamedTuple):
    kind: str
    job: Callable
    fixes: dict[str, str]
    harmful: dict[str, str]
    tolerance: float
    under: str  # "block", "ranks", or "command", which knows that it has seen the whole job


ROWS, RERUNS = [], []


def advised(kind, harmful=(), tolerance=1e-5, under="block", marks=(), **fixes):
    def add(job):
        row = Row(kind, job, fixes, dict(harmful), tolerance, under)
        ROWS.append(pytest.param(row, id=job.__name__, marks=marks))
        return job

    return add


def linear(inputs=3, outputs=3):
    return nn.Linear(inputs, outputs, dtype=torch.float64)


def flat(*modules):
    return torch.cat([each.detach().flatten() for module in modules for each in module.state_dict().values()])


def gradient(loss):
    """Make a job of a layer's loss. Its reference is a finite difference, which owes nothing to autograd."""

    @torch.no_grad()
    def nudged(at, by):
        torch.manual_seed(0)
        layer = linear()
        layer.weight.view(-1)[at] += by
        return loss(layer, "reference")

    @wraps(loss)
    def job(how):
        if how == "reference":
            return torch.stack([(nudged(at, 1e-6) - nudged(at, -1e-6)) / 2e-6 for at in range(9)])
        layer = linear()
        loss(layer, how).backward()
        Descent(layer.parameters()).step()
        return X.new_zeros(9) if layer.weight.grad is None else layer.weight.grad.flatten()

    return job


def descend(loss, *modules):
    """A reference's step. It keeps no graph and uses no `.grad`, so nothing can leak from one loss to another."""
    parameters = [each for module in modules for each in module.parameters()]
    for parameter, slope in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.data = parameter.data - 0.01 * slope


def learn(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()


def rerun(kind, role, quote, marks=()):
    def add(job):
        RERUNS.append(pytest.param(quote, kind, role, job, id=job.__name__, marks=marks))

    return add
