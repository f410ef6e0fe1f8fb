"""An error that the job caught and survived is no finding of the command."""

import pytest

from repros.explainer import explanation as module
from repros.explainer.explanation import Announcer, Explanation
from tests.explainer.marks import leaf, watch

JOB = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def probe():
    try:
        model(torch.ones(2)).argmax().float().backward()
    except RuntimeError:
        pass
def train():
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("ending", "code", "is_finding"),
    [
        ("train(); probe()", 0, False),
        ("probe(); train(); raise SystemExit(7)", 7, False),
        ("probe(); raise SystemExit(7)", 1, True),
    ],
)
@pytest.mark.slow
def test_it_is_a_finding_only_if_the_job_fails_on_it(ending, code, is_finding, explain_script):
    done = explain_script(JOB + ending)
    assert (done.returncode, done.json["unsettled"]) == (code, [])
    assert (len(done.json["findings"]), len(done.json["warnings"])) == (is_finding, not is_finding)
    assert ("and the job went on" in done.stderr, "no fault" in done.stderr) == (not is_finding, False)


def test_a_job_that_hangs_after_it_has_still_told_it(monkeypatch, capsys):
    (finding,) = watch(lambda: leaf(2).detach().sum().backward()).findings
    explanation = Explanation(announce := Announcer())
    explanation.hold(finding)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(module, "_HELD_SECONDS", -1)
    announce(explanation)
    assert "no-gradient" in capsys.readouterr().err
