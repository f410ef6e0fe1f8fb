"""Candidates stay out of the way, and all of them that a CPU can run is run."""

import json
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from repros.harness import PLAIN
from repros.harness.run import Run
from repros.suite import catalog
from repros.suite.catalog import declaration
from repros.suite.catalog.trial import Trial
from repros.suite.judging import defects
from repros.suite.judging.optimizers import History
from repros.suite.judging.recording import RecordOptions, record_training
from repros.suite.judging.references import run_with_references
from repros.suite.judging.verdict import judge
from repros.suite.report import grid
from repros.suite.results import Batch, Result
from tests.conftest import ROOT, Process

TRIALS = [trial for trial in catalog.select(candidates=True) if trial.variant.candidate]
CPU = torch.device("cpu")


def test_a_candidate_runs_only_when_asked_for():
    assert TRIALS and not any(trial.variant.candidate for trial in catalog.select())
    assert len(catalog.select(["offload-race"])) == 5
    assert len(catalog.select(["offload-race:wait-stream"])) == 1


def test_a_candidate_among_proven_variants_has_to_be_named(tmp_path):
    template = (catalog.CASES.parent / "suite" / "new" / "template.py").read_text()
    (path := tmp_path / "case.py").write_text(template.replace("[PLAIN],", "[PLAIN], candidate=True,"))
    assert "write-first" not in {trial.variant.name for trial in catalog.select([str(path)])}
    assert "write-first" in {trial.variant.name for trial in catalog.select([str(path)], candidates=True)}
    assert len(catalog.select([f"{path}:write-first"])) == 1


def test_pytest_leaves_them_out_unless_asked():
    def collected(*flags):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "tests/test_offload_race.py", *flags]
        return Process(command, cwd=ROOT, stdout=-1, text=True).communicate()[0].count("::test_offload_race[")

    assert (collected(), collected("--candidates", "-m", "candidate")) == (0, 5)


def test_list_and_show_mark_them(cli):
    rows = {line.split()[0]: line.split()[1] for line in cli("list").stdout.splitlines() if line}
    assert (rows["offload-race"], rows["triton-overwrites-saved"]) == ("GPU", "every")
    shown = cli("show", "offload-race").stdout
    assert "reported (candidate; needs CUDA)" in shown and "torch 2.11.0 (no other tried)" in shown


@pytest.mark.slow
def test_no_count_includes_them(repros_run, cli):
    done = repros_run("ddp-ready-twice:no-ddp", "checkpoint-cuda-rng", "--json", "out.json", "-n", "1")
    assert "checkpoint-cuda-rng (candidate)" in done.stdout
    assert "1 clean, 0 surprises; candidates: 1 reproduced, 2 clean, 0 surprises" in done.stdout
    (run,) = json.loads((cli.folder / "out.json").read_text())["runs"]
    assert [result.get("candidate") for result in run["results"]] == [None, True, True, True]

    proven = Result("a", "reported", "failure", PLAIN, "reproduced", "reproduced")
    table = grid.arrange([Batch({}, "", "cpu", [proven, replace(proven, variant="x", role="fix", candidate=True)])])
    assert list(table.rows) == ["a", "a (candidate)"]


@pytest.mark.parametrize("trial", [t for t in TRIALS if not t.variant.cuda_only], ids=lambda trial: trial.name)
def test_what_needs_no_card_is_as_declared_on_the_cpu(cpu_suite, trial):
    result = cpu_suite.run(trial)
    if result.outcome == "skipped":
        pytest.skip(result.detail)
    assert result.outcome == result.expected, result.account()


@pytest.mark.parametrize("trial", [t for t in TRIALS if t.variant.cuda_only], ids=lambda trial: trial.name)
def test_every_reference_takes_a_correct_step_on_the_cpu(trial):
    case = declaration.imported(catalog.read(trial.path).source)
    variant = case.variant(trial.variant.name)
    predicted = [fails.signature.prediction.train for fails in variant.fails if fails.signature.prediction]
    for train in filter(None, [variant.reference or case.reference, *predicted]):
        record = record_training(train, trial.setup, CPU, [0], RecordOptions(History()))
        assert record.raised is None
        assert [*defects.idle(record.steps), *defects.non_finite(record.steps[-1])] == []


def after(name, predicted):
    case, run = declaration.imported(catalog.find(name)[0].source), Run(PLAIN, CPU, [0])
    (case.variant("reported").fails[0].signature.prediction.train if predicted else case.reference)(run)
    return list(run.models.parameters())


@pytest.mark.parametrize(
    ("name", "seen"),
    [
        ("offload-race", 0.35),
        ("pinned-buffer-refilled", 0.541),
        ("graphed-accumulation", 0.705),
        ("checkpoint-cuda-rng", 0.767),
    ],
)
def test_a_prediction_is_as_wrong_as_an_h100_was(name, seen):
    """The card had other random data, which moves such an error by about a tenth."""
    measured = slice(None if name == "graphed-accumulation" else 1)  # the parameters that were measured there
    right, wrong = (torch.cat([p.grad.flatten() for p in after(name, each)[measured]]) for each in (False, True))
    assert ((wrong - right).norm() / right.norm()).item() == pytest.approx(seen, rel=0.15)


def test_the_frozen_rate_moves_the_weights_as_it_did_on_an_h100():
    assert after("graph-freezes-lr", predicted=True)[0].mean().item() == pytest.approx(-5 * 0.1, rel=1e-3)


@pytest.fixture
def in_order(monkeypatch):
    """Stand-ins for streams, events and graphs under which all happens at once, on the CPU. No race can show."""
    for name in ("Stream", "Event", "current_stream", "stream", "synchronize", "_sleep"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock(**{"return_value.__exit__.return_value": False}))
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda model, _: model)
    monkeypatch.setattr(torch, "compile", lambda model, mode: model)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor, raising=False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None, raising=False)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=None, make=torch.empty, **rest: make(*size, **rest))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.mark.parametrize(
    "trial",
    [t for t in TRIALS if t.case.name in ("offload-race", "pinned-buffer-refilled", "graphed-accumulation")],
    ids=lambda trial: trial.name,
)
def test_with_everything_in_order_a_variant_is_its_reference(trial, in_order):
    case = declaration.imported(catalog.read(trial.path).source)
    imported = replace(trial, case=case, variant=case.variant(trial.variant.name))
    verdict = judge([], trial.setup, [run_with_references(imported, CPU, 0, [], lambda: None)])
    assert verdict.outcome == "clean", verdict


def test_a_fused_attention_kernel_meets_what_is_asked_of_the_efficient_one():
    case = declaration.imported(catalog.find("cudnn-attention-nan")[0].source)
    variant = case.variant("efficient-kernel")
    on_the_cpu = replace(variant, train=partial(variant.train, backend="FLASH_ATTENTION"))
    trial = Trial(None, case, on_the_cpu, variant.setups[0])
    verdict = judge([], trial.setup, [run_with_references(trial, CPU, 0, [], lambda: None)])
    assert verdict.outcome == "clean" and "query_gradient_is_finite=True" in verdict.detail
