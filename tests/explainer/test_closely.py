"""Which steps are watched closely."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import repros
from repros import compat
from repros.base.errors import WrongCall
from repros.explainer import settings
from repros.watch import closely, keys
from repros.watch.flow import TensorRecord
from tests.explainer.marks import assert_marked, fit, leaf, watch


def close_steps(steps, size=1, **options):
    weight, seen = leaf(size), []

    def loss(step):
        if keys.is_on(keys.OPERATIONS):
            seen.append(step)
        return weight.exp().sum()

    watch(fit, [weight], loss, steps, **options)
    assert not keys.is_on(keys.OPERATIONS)
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2]),
        ({"closely": 6}, [0, 1, 2, 6]),
        ({"closely": "5-7"}, [0, 1, 2, 5, 6, 7]),
        ({"closely": range(7, 9)}, [0, 1, 2, 7, 8]),
        ({"closely": "all"}, list(range(10))),
        ({"only": ["overwritten"]}, []),
    ],
)
@pytest.mark.usefixtures("long_job")
def test_the_first_steps_and_those_asked_for(options, expected):
    assert close_steps(10, **options) == expected


def test_steps_are_watched_closely_until_the_budget_is_spent(monkeypatch):
    assert close_steps(200) == list(range(200))
    monkeypatch.setattr(closely, "BUDGET", 100)
    seen = close_steps(200)
    assert 10 < len(seen) < 50
    assert seen == list(range(len(seen))) == close_steps(200)


def test_large_tensors_spend_it_sooner(monkeypatch):
    monkeypatch.setattr(closely, "BUDGET", 100)
    assert len(close_steps(30, 1 << 20)) < len(close_steps(30)) / 2


@pytest.mark.usefixtures("long_job")
def test_a_step_that_grows_long_is_watched_for_a_while(monkeypatch):
    monkeypatch.setattr(closely, "FOR_LONG_STEPS", 20)
    weight, seen = leaf(1), []

    def loss(step):
        for _ in range(100 if step == 5 else 1):
            seen.append((step, keys.is_on(keys.OPERATIONS)))
            result = weight.exp()
        return result.sum()

    watch(fit, [weight], loss, 8)
    assert 15 < seen.count((5, True)) < 25 and (6, False) in seen


@pytest.mark.parametrize("text", ["", "-1", "7-5", "1,2", "some", "1.5"])
def test_steps_that_cannot_be_read(text):
    with pytest.raises(WrongCall, match="a range"):
        settings.steps(text)


@pytest.mark.parametrize("option", [["--closely", "x"], ["--stall", "0"], ["--stall", "nan"], ["--stall", "x"]])
def test_a_wrong_option_runs_nothing(option, cli):
    cli.write("train.py", "print('ran')")
    done = cli("explain", *option, "train.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert option[0][2:] in done.stderr


@pytest.mark.slow
def test_the_command_hands_the_steps_on(explain_script):
    text = "import torch, repros.watch.closely as it\nit.BUDGET = 0\n"
    text += "for at in range(9):\n    (torch.ones(1, requires_grad=True) * (7 - at)).log().backward()"
    (finding,) = explain_script(text, "--closely", "7", "train.py").json["findings"]
    assert (finding["step"], finding["places"][0]["role"]) == (7, "made")


def test_work_that_saves_nothing_is_soon_left_alone(monkeypatch):
    monkeypatch.setattr(closely, "_MOST_UNSAVED", 20)
    with repros.explain(quiet=True):
        for _ in range(30):
            torch.ones(1)
        assert not keys.is_on(keys.OPERATIONS)
        leaf(1).exp()
        assert keys.is_on(keys.OPERATIONS)


@pytest.mark.parametrize("steps", [None, "all"])
@pytest.mark.usefixtures("long_job")
def test_what_is_kept_of_a_step_does_not_pile_up(steps):
    model, counts = nn.Linear(2, 2), {}

    def loss(step):
        if step in (40, 80):
            gc.collect()
            counts[step] = sum(type(each) is TensorRecord for each in gc.get_objects())
        model.running = getattr(model, "running", 0) + model(torch.ones(2)).detach()
        return model(model.running).sum()

    watch(fit, model.parameters(), loss, 81, closely=steps)
    assert counts[80] == counts[40]
    assert bool(counts[80]) == bool(steps)


@pytest.mark.skipif(not compat.torch_since("2.3"), reason="before 2.3 it is compiled again after the first step")
def test_compiled_code_is_compiled_once():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def program():
        model = nn.Linear(2, 2)
        compiled = torch.compile(lambda x: model(x).sin().sum(), backend=backend)
        fit(model.parameters(), lambda _: compiled(torch.ones(2)), 6)

    assert watch(program).failure is None
    assert len(graphs) == 1


@pytest.mark.usefixtures("long_job")
def test_a_step_that_ends_inside_a_checkpoint_leaves_that_watched():
    weight, other = leaf(3), leaf(3)

    def block(x):
        with torch.enable_grad():
            torch.autograd.grad(other.sum(), other)
        return (x + weight).sin()  # SAVED

    def program():
        for _ in range(4):
            leaf(1).sum().backward()
        loss = checkpoint(block, leaf(3), use_reentrant=True).sum()
        weight.data.add_(1)  # WRITE
        loss.backward()

    assert_marked(watch(program).findings, silent=True)


ENDS = {
    "a fork of multiprocessing": "torch.multiprocessing.start_processes(train, start_method='fork')",
    "os._exit": "train(0); os._exit(0)",
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.slow
def test_a_process_that_ends_with_no_exit_handlers_on_a_bad_loss_gets_no_all_clear(end, explain_script):
    text = f"import os, torch\ndef train(_):\n    torch.zeros(1, requires_grad=True).log().backward()\n{ENDS[end]}"
    told = explain_script(text).json
    assert ([each["kind"] for each in told["findings"]], told["complete"]) == (
        ([], False) if end == "os._exit" else (["non-finite"], True)
    )
