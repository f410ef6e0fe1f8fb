"""A place inside a function that is called several times says which call is meant."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from repros.explainer.findings import describe
from tests.explainer.marks import Descent, watch


class Critic(nn.Linear):
    def forward(self, x):
        return super().forward(x).sigmoid()


def one_step(call):
    critic, fake = Critic(2, 1), torch.ones(2, requires_grad=True)
    optimizer = Descent(critic.parameters())
    call(critic, torch.ones(2, requires_grad=True)).sum().backward()  # first
    score = call(critic, fake)  # second
    optimizer.step()
    score.sum().backward()


def directly(critic, x):
    return critic(x)


def in_a_checkpoint(critic, x):
    return checkpoint(critic, x, use_reentrant=False)


@pytest.mark.parametrize("call", [directly, in_a_checkpoint])
def test_the_call_that_is_meant(call):
    def program():
        one_step(call)  # shared

    (finding,) = watch(program).findings
    sources = [each["source"] for each in finding["saved"]["callers"]]
    assert [source.rpartition("# ")[2] for source in sources[1:3]] == ["second", "shared"]
    assert "(critic, x" in sources[0] or "critic(x)" in sources[0]
    text = describe(finding)
    assert ("# second" in text, "# first" in text, "# shared" in text) == (True, False, False)
