import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from repros.harness import FULL_REENTRANT, REENTRANT
from repros.suite.report import result_file
from repros.suite.results import Batch, Result

SCRIPT = Path(__file__).parents[2] / ".github" / "nightly.py"
NIGHTLY_INDEX = "http://127.0.0.1/nightly"


@pytest.fixture
def step(cli, monkeypatch):
    """Runs one step as the workflow does, and returns its exit code, its output and the job summary."""

    def run(name, **variables):
        output, summary = cli.write("output", ""), cli.write("summary", "")
        defaults = {"DEVICE": "cpu", "BACKEND": "cpu", "NIGHTLY_INDEX": NIGHTLY_INDEX}
        defaults |= {"GITHUB_OUTPUT": str(output), "GITHUB_STEP_SUMMARY": str(summary)}
        for variable, value in (defaults | variables).items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), name])
        monkeypatch.chdir(cli.folder)
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        jobs = json.loads(output.read_text().partition("=")[2])
        return ended.value.code, {job["name"]: shlex.split(job["arguments"]) for job in jobs}, summary.read_text()

    return run


@pytest.fixture
def merge(cli, step):
    """Each leg is (torch, diffusers, outcome) of one trial that is expected clean, or None if it left no file."""

    def run(changes, variant="reported", setup=REENTRANT, **variables):
        legs = {f"torch-{version}": (f"{version}+cpu", "0.40.0", "clean") for version in ("2.1.2", "2.2.2", "2.3.1")}
        legs |= {"torch-nightly": ("2.4.0.dev20240101+cpu", "0.40.0", "clean"), **changes}
        if variables.get("NIGHTLY_INDEX") == "":
            del legs["torch-nightly"]
        (cli.folder / "legs").mkdir()
        for name, leg in legs.items():
            if leg:
                result = Result("flux2-checkpoint", variant, "failure", setup, leg[2], "clean")
                batch = Batch({"torch": leg[0], "diffusers": leg[1]}, "3.12.0", "cpu", [result])
                result_file.save(cli.folder / "legs" / f"{name}.json", [batch])
        return step("merge", LEGS=json.dumps([{"name": name} for name in legs]), **variables)

    return run


def test_the_legs_come_from_the_index(step, index):
    for version in ("1.10.0", "2.0.0", "2.0.1", "2.1.0"):
        index.add("torch", version)
    code, legs, _ = step("plan", VERSIONS="minors")
    assert code == 0
    assert list(legs) == ["torch-2.0.1", "torch-2.1.0", "diffusers-0.36.0", "diffusers-newest", "torch-nightly"]
    assert legs["diffusers-0.36.0"] == ["--torch", "2.1.0", "--with", "diffusers==0.36.0", "--torch-backend", "cpu"]
    assert legs["torch-nightly"] == ["--torch", "latest", "--pre", "--index", NIGHTLY_INDEX]


@pytest.mark.parametrize(("device", "words"), [("cpu", "hosted CPUs"), ("cuda", "GPU runners")])
def test_a_calm_night_passes_and_says_where_it_ran(merge, cli, device, words):
    code, bisections, summary = merge({}, DEVICE=device)
    assert (code, bisections) == (0, {})
    assert words in summary
    assert "flux2-checkpoint" in (cli.folder / "report.html").read_text()


@pytest.mark.parametrize("leg", [None, ("2.2.2", "0.40.0", "skipped")])
def test_a_leg_that_produced_nothing_fails_the_run(merge, leg):
    code, _, summary = merge({"torch-2.2.2": leg})
    assert code == 3
    assert "Untested: `torch-2.2.2`" in summary


def test_with_no_variable_set_the_run_passes_and_says_how_to_turn_the_nightly_wheel_on(merge):
    code, _, summary = merge({}, NIGHTLY_INDEX="")
    assert code == 0
    assert "nightly wheel was not tried" in summary
    assert "TORCH_NIGHTLY_INDEX" in summary


@pytest.mark.parametrize(
    ("name", "leg", "words"),
    [
        ("torch-nightly", None, "produced no results"),
        ("torch-nightly", ("2.3.1+cpu", "0.40.0", "clean"), "which is no nightly"),
        ("torch-nightly", ("2.4.0.dev1+cpu", "0.36.0", "clean"), "got diffusers 0.36.0, and not 0.40.0"),
        ("diffusers-newest", ("2.3.1+cpu", "0.36.0", "clean"), "got diffusers 0.36.0, and not 0.40.0"),
    ],
)
def test_a_leg_that_did_not_test_what_it_is_for_fails_the_run(merge, name, leg, words):
    code, _, summary = merge({name: leg})
    assert code == 3
    assert words in summary


@pytest.mark.parametrize(
    ("leg", "torch", "flags"),
    [
        ("torch-2.3.1", "2.3.1+cpu", "--old 2.2.2 --new 2.3.1"),
        ("torch-2.1.2", "2.1.2+cpu", "--old 2.1.2 --new 2.2.2"),
        ("torch-nightly", "2.4.0.dev1+cpu", f"--new 2.4.0.dev1 --pre --index {NIGHTLY_INDEX}"),
    ],
)
def test_a_surprise_is_bisected_towards_the_nearest_leg_that_differs(merge, leg, torch, flags):
    code, bisections, _ = merge({leg: (torch, "0.40.0", "error")})
    assert code == 1
    assert bisections == {"flux2-checkpoint": f"flux2-checkpoint:reported --setup fp32-reentrant {flags}".split()}


def test_a_surprise_that_only_diffusers_explains_bisects_diffusers(merge):
    _, bisections, _ = merge({"diffusers-newest": ("2.3.1+cpu", "0.43.0", "reproduced")}, "diffusers", FULL_REENTRANT)
    assert " ".join(bisections["flux2-checkpoint"][3:]) == "--package diffusers --torch 2.3.1 --old 0.40.0 --new 0.43.0"
