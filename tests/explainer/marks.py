"""A test program marks the line that saves and the line that writes. Only the tests read the marks."""

import re

import torch


def leaf(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape).clone().requires_grad_()


class Descent(torch.optim.Optimizer):
    """In torch 2.1 a built-in optimizer calls no hooks once any test has compiled something."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad, alpha=0.01)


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
