"""`--explain`, with a library whose releases write to a saved tensor loudly and then silently."""

from importlib import metadata

import pytest

from tests.releases.opening import handover

pytestmark = pytest.mark.slow

SCRIPT = """\
import os
os.environ["REAL_TORCH"] = "1"
import torch, layers
gate = torch.ones(2, requires_grad=True).sigmoid()
layers.shift(gate)
gate.sum().backward()
"""
SHIFTS = {"loud": "x.add_(1)", "silent": "x.data.add_(1)", "sound": "x + 1", "broken": "x.absent"}


@pytest.fixture
def publish(index, cli):
    index.add("torch", metadata.version("torch"), handover("'REAL_TORCH' in os.environ"))
    cli.write("train.py", SCRIPT)

    def add(*shifts):
        for major, shift in enumerate(shifts, start=1):
            index.add("layers", f"{major}.0", f"def shift(x): {SHIFTS[shift]}")

    return add


def test_it_finds_where_a_fault_went_silent(publish, repros):
    publish("loud", "silent")
    done = repros("bisect", "--explain", "--package", "layers", "--", "python", "train.py")
    assert (done.returncode, done.json["last_old"], done.json["first_new"]) == (0, "1.0", "2.0")
    loud, silent = (probe["detail"] for probe in done.json["probes"])
    assert loud.startswith("overwritten (PyTorch raised), saved at train.py:4")
    assert silent.startswith("overwritten (silent), saved at train.py:4")
    assert "--explain --device cpu -- python train.py" in done.json["summary"]


@pytest.mark.parametrize(
    ("shift", "code", "outcomes"), [("silent", 1, ["reproduced"]), ("sound", 0, ["clean"]), ("broken", 3, [])]
)
def test_a_matrix_has_the_findings_and_no_unearned_all_clear(publish, repros, shift, code, outcomes):
    publish(shift)
    done = repros("matrix", "--torch", "latest", "--with", "layers", "--explain", "--", "sh", "-c", "python train.py")
    results = done.json["runs"][0]["results"]
    assert (done.returncode, [result["outcome"] for result in results]) == (code, outcomes)
    assert [finding["silent"] for result in results for finding in result["findings"]] == [True] * (shift == "silent")


def test_a_run_that_dies_of_something_else_may_have_more_faults(publish, repros, cli):
    publish("silent")
    cli.write("train.py", SCRIPT + "layers.absent()")
    done = repros("matrix", "--torch", "latest", "--with", "layers", "--explain", "--", "python", "train.py")
    assert done.returncode == 3
    assert "no fault that accounts for that" in done.stdout


def test_a_run_with_no_backward_is_untested(publish, repros, cli):
    publish("silent")
    cli.write("train.py", SCRIPT.replace(".backward()", ""))
    done = repros("matrix", "--torch", "latest", "--with", "layers", "--explain", "--", "python", "train.py")
    assert done.returncode == 3
    assert "it ran no backward" in done.stdout


@pytest.mark.parametrize(
    ("version", "cause"), [("2.0.0", "explain needs torch 2.1"), ("2.1.0", "never imported torch")]
)
def test_what_explain_did_not_watch_is_untested(index, repros, version, cause):
    index.add("torch", version)
    done = repros("matrix", "--torch", version, "--explain", "--", "python", "-c", "pass")
    assert done.returncode == 3
    assert cause in done.stdout


def test_a_run_in_which_explain_failed_is_untested(publish, repros, cli):
    publish("sound")
    child = "import sys; sys.modules['repros.watch.job.process'] = None; import torch"
    cli.write("train.py", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])\n" + SCRIPT)
    done = repros("matrix", "--torch", "latest", "--with", "layers", "--explain", "--", "python", "train.py")
    assert (done.returncode, done.json["runs"][0]["results"]) == (3, [])
    assert "explain itself failed" in done.stdout
