import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from repros import catalog
from repros.errors import WrongCall
from repros.judging.evidence import Raised
from repros.sharing.export import script
from repros.versions import installed, within

# A fork of a process that has imported torch, in which this project cannot be imported.
RUN = """\
import gc, os, runpy, sys
gc.freeze()  # or the collector would copy every page of the fork
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.update(variables)
sys.modules["repros"] = None
runpy.run_path(path, run_name="__main__")
"""


def hiding_gpus(device):
    return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


@pytest.fixture
def device(suite):
    """Where a script may run. This test's own ranks may be holding an exclusive GPU."""
    return "cpu" if suite.machine.exclusive else suite.machine.device


def run_exported(trial, folder, device="cpu"):
    (folder / "exported.py").write_text(script(trial))
    return run_script(folder / "exported.py", device)


def run_script(path, device):
    """What the script raised, if anything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(exec, RUN, {"path": str(path), "variables": hiding_gpus(device)}).exception()


@pytest.mark.parametrize("name", [found.case.name for found in catalog.built_in()])
def test_the_exported_failure_fails_and_a_fix_passes(name, device, tmp_path):
    trials = catalog.select([name])
    reported = next(trial for trial in trials if trial.variant.name == "reported")
    expected = reported.variant.expected_failure(reported.setup, device, {"torch": installed("torch")})
    error = run_exported(reported, tmp_path, device)
    if expected is None:
        assert error is None
    elif expected.signature.prediction is None:
        assert expected.signature.is_raised(Raised.of(error).types, str(error), reported.setup.dtype), error
    else:
        assert isinstance(error, AssertionError)
    assert run_exported(next(trial for trial in trials if trial.variant.role == "fix"), tmp_path, device) is None


def test_a_script_starts_its_own_ranks(cli, device):
    assert cli("export", "poseguider-batchnorm:silent-buffer", "-o", "bug.py").returncode == 0
    error = str(run_script(cli.folder / "bug.py", device))
    if not within(installed("torch"), since="2.12"):
        assert "[4]] is at version" in error
    else:
        assert "gradient of 0.projection.weight is " + ("28.67% off" if device == "cpu" else "") in error


def test_a_failure_that_lies_past_the_gradients_shows_in_the_script(tmp_path):
    (trial,) = catalog.select([f"{Path(__file__).parents[1]}/judging/whole_step_case.py:predicted-ascent"])
    assert str(run_exported(trial, tmp_path)) == "in step 0, the update of 0.first.weight is 200.00% off"
    assert "running_mean is 90.00% off" in str(run_exported(catalog.select(["batchnorm-stats-twice"])[0], tmp_path))


def with_template(tmp_path, old, new):
    template = (catalog.CASES.parent / "sharing" / "template.py").read_text()
    (tmp_path / "case.py").write_text(template.replace(old, new))
    return str(tmp_path / "case.py")


def test_the_expectation_is_given_for_each_device(tmp_path):
    path = with_template(tmp_path, '"overwritten")]', '"overwritten", where={"device": "cuda"})]')
    text = script(catalog.select_variant(path)[0])
    assert "# On the CPU: Expected to run without error.\n# On CUDA: Fails on every torch: RuntimeError: [6, 8]" in text


def test_a_script_that_needs_cuda_says_so_and_does_not_pass_without_it(tmp_path):
    path = with_template(tmp_path, '"overwritten")]', '"overwritten", where={"device": "cuda"})], cuda_only=True')
    trial = catalog.select_variant(path)[0]
    assert "# Needs CUDA.\n# Fails on every torch" in script(trial)
    assert "without error" not in script(trial)
    assert "needs CUDA" in str(run_exported(trial, tmp_path))


def test_every_trial_exports_to_short_code_with_no_loose_name(tmp_path):
    for trial in catalog.select():
        text = script(trial)
        assert "repros" not in text
        assert text.count("\n") < 380, trial.id
        (tmp_path / f"{trial.case.name}-{trial.id}.py").write_text(text)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_new_case_runs_and_exports_as_it_is(cli, cpu_suite):
    assert cli("new", "stale-mask").returncode == 0
    path = cli.folder / "stale_mask.py"
    results = [cpu_suite.run(trial) for trial in catalog.select([str(path)])]
    assert [result.outcome for result in results] == ["reproduced"] * 2 + ["clean"] * 3
    assert {result.case for result in results} == {"stale-mask"}
    assert "is at version 1" in str(run_exported(catalog.select_variant(str(path))[0], cli.folder))

    path.write_text(path.read_text() + "# my work\n")
    for arguments in (["new", "stale-mask"], ["new", "../up"], ["new", "uniformer-dpe"], ["export", path, "-o", path]):
        assert cli(*arguments).returncode == 2
    assert path.read_text().endswith("# my work\n")


def test_a_lambda_cannot_be_exported(tmp_path):
    path = with_template(tmp_path, "activation=out_of_place", "activation=lambda x: x")
    with pytest.raises(WrongCall, match="use named functions"):
        script(catalog.select_variant(f"{path}:out-of-place")[0])
