"""A test program marks the line that saves and the line that writes. Only the tests read the marks."""

import contextlib
import re

import pytest
import torch

import repros
from repros import compat

needs_groups = pytest.mark.skipif(not compat.torch_since("2.2"), reason="torch 2.1 cannot tell process groups apart")
needs_scaler = pytest.mark.skipif(not compat.torch_since("2.3"), reason="GradScaler on the CPU needs torch 2.3")


def leaf(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape).clone().requires_grad_()


class Descent(torch.optim.Optimizer):
    """In torch 2.1 a built-in optimizer calls no hooks once any test has compiled something."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in (each for group in self.param_groups for each in group["params"]):
            if each.grad is not None:
                each.sub_(each.grad, alpha=0.01)


def fit(parameters, loss, steps=3):
    optimizer = Descent(parameters)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


def watch(program, *args, **options):
    """The explanation. What the program raised is in its `failure`."""
    torch.manual_seed(0)
    with contextlib.suppress(RuntimeError), repros.explain(quiet=True, **options) as explanation:
        program(*args)
    return explanation


def assert_told(explanation, kind, *roles, warning=False):
    """It told one thing, and its first places have those roles, each on a line that is marked with its role."""
    told, other = explanation.findings, explanation.warnings
    told, other = (other, told) if warning else (told, other)
    assert ([each["kind"] for each in told], other) == ([kind], []), str(explanation)
    places = told[0]["places"][: len(roles)]
    assert tuple(each["role"] for each in places) == roles, str(explanation)
    for place in places:
        assert re.search(f"#.* {place['role'].upper()}", place["source"]), str(explanation)
    return told[0]


def assert_quiet(explanation):
    assert (explanation.findings, explanation.warnings, explanation.failure) == ([], [], None), str(explanation)
    assert explanation.steps
    assert explanation.complete, explanation.notes


def assert_marked(findings, silent):
    assert len(findings) == 1, findings
    (finding,) = findings
    assert (finding["kind"], finding["silent"]) == ("overwritten", silent), finding
    assert re.search("#.* SAVED", finding["saved"]["source"]), finding
    assert re.search("#.* WRITE", finding["write"]["source"]), finding


def spoil():
    """One backward that reads an overwritten tensor, and raises nothing."""
    y = leaf(3).exp()  # SAVED
    y.data.add_(1)  # WRITE
    y.sum().backward()
