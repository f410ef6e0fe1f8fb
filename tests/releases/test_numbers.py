"""`bisect`, `matrix` and `compare` on a command that passes everywhere.

Each release is this Python's own torch, with a `scale` that the job's loss depends on.
"""

import sys

import pytest

pytestmark = pytest.mark.slow

PACKAGES = [each for each in sys.path if "-packages" in each]
RELEASE = """
import sys
own = sys.modules.pop("torch")
sys.path[:0] = {path!r}
import torch
torch.__version__, torch.scale = own.__version__, {scale}
"""
JOB = """import torch
weight = torch.ones(4, requires_grad=True)
for step in range(3):
    loss = (weight * (torch.scale if step else 1.0)).sum()
    loss.backward()
"""


@pytest.fixture
def scales(index, cli):
    def publish(*each):
        cli.write("train.py", JOB)
        for minor, scale in enumerate(each, 20):
            source = RELEASE.format(path=PACKAGES, scale=scale)
            index.add("torch", f"2.{minor}.0", source)

    return publish


def test_a_silent_change_is_bisected_with_no_flag(scales, repros):
    scales(1, 1.0000001, 2)
    done = repros("bisect", "--confirm", "1", "--", "python", "train.py")
    assert (done.returncode, done.json["last_old"], done.json["first_new"]) == (0, "2.21.0", "2.22.0"), done.stdout
    assert (done.json["difference"]["step"], done.json["difference"]["places"][0]["line"]) == (1, 4)
    assert "parts from torch 2.20.0 in step 1, in the forward, at train.py:4" in done.json["summary"]


def test_a_change_that_was_undone_is_left_to_the_matrix(scales, repros, cli):
    scales(1, 2, 1)
    done = repros("bisect", "--", "python", "train.py")
    assert (done.returncode, done.json["status"]) == (3, "no-change")
    assert "are the same in 3 steps" in done.json["summary"]
    assert "Only the two ends ran" in done.json["summary"]
    assert "`repros matrix --torch '>=2.20.0,<=2.22.0' --device cpu -- python train.py`" in done.json["summary"]
    done = repros("matrix", "--torch", ">=2.20.0,<=2.22.0", "--", "python", "train.py")
    assert done.returncode == 0
    assert [run["results"][0].get("numbers", {}).get("against") for run in done.json["runs"]] == [
        None,
        "2.20.0",
        "2.21.0",
    ]
    assert done.stdout.count("changed: passed, and parts from torch") == 2
    repros("report", (cli.folder / "out.json").rename("matrix.json"), "--markdown", "out.md")
    assert "| ○ | ≠ | ≠ |" in (cli.folder / "out.md").read_text()


@pytest.mark.sweep
def test_no_release_is_blamed_for_a_job_that_does_not_repeat(scales, repros):
    scales(*["1 + torch.tensor(list(__import__('os').urandom(4))) / 256"] * 2)
    done = repros("bisect", "--", "python", "train.py")
    assert (done.returncode, done.json["status"], done.json["first_new"]) == (3, "ambiguous", None)
    assert "does not repeat itself" in done.json["summary"]


@pytest.mark.sweep
def test_two_releases_are_compared(scales, repros):
    scales(1, 2)
    done = repros("compare", "--torch", "2.21.0,2.20.0", "--", "python", "train.py")
    assert done.returncode == 1
    assert "torch 2.21.0 and torch 2.20.0 part in step 1, in the forward" in done.stdout
    assert "2 against 1" in done.stdout


@pytest.mark.sweep
def test_a_difference_is_reduced(index, repros, cli):
    kernel = "library = torch.library.Library('aten', 'IMPL')\nlibrary.impl('tanh_backward', lambda g, y: g * y, 'CPU')"
    for version, more in (("2.20.0", ""), ("2.21.0", kernel)):
        index.add("torch", version, RELEASE.format(path=PACKAGES, scale=1) + more)
    cli.write("train.py", JOB.replace("weight * (", "weight.tanh() * ("))
    done = repros("reduce", "--torch", "2.20.0,2.21.0", "--", "python", "train.py")
    assert done.returncode == 0, done.stdout
    script = (cli.folder / "repro.py").read_text()
    assert ".tanh()  # its gradient differs" in script
    exec(script, {})  # this Python's torch is the first release
