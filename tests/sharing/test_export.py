import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from repros import catalog
from repros.errors import WrongCall
from repros.harness import Overwritten, Raises
from repros.judging.evidence import Raised
from repros.judging.verdict import is_raised_by
from repros.sharing.export import script

# A fork of a process that has imported torch, in which this project cannot be imported.
RUN = """\
import os, runpy, sys
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
sys.modules["repros"] = None
runpy.run_path(path, run_name="__main__")
"""


def run_exported(trial, folder):
    """What the script raised, if anything."""
    path = folder / "exported.py"
    path.write_text(script(trial))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(exec, RUN, {"path": str(path)}).exception()


@pytest.mark.parametrize("name", [found.case.name for found in catalog.built_in()])
def test_the_exported_failure_fails_and_a_fix_passes(name, suite, tmp_path):
    trials = catalog.select([name])
    reported = next(trial for trial in trials if trial.variant.name == "reported")
    expected = reported.variant.expected_failure(reported.setup, suite.machine.device, suite.machine.packages)
    error = run_exported(reported, tmp_path)
    if expected is None:
        assert error is None
    elif isinstance(expected.signature, Raises | Overwritten):
        assert is_raised_by(expected.signature, Raised.of(error), reported.setup), error
    else:
        assert isinstance(error, AssertionError)
    assert run_exported(next(trial for trial in trials if trial.variant.role == "fix"), tmp_path) is None


def test_a_script_starts_its_own_ranks(cli):
    assert cli("export", "poseguider-batchnorm:silent-buffer", "-o", "bug.py").returncode == 0
    variables = cli.variables | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-I", cli.folder / "bug.py"], capture_output=True, text=True, env=variables)
    assert done.returncode == 1
    assert "gradient of 0.projection.weight is 28.7% off" in done.stderr or "[4]] is at version 1" in done.stderr


def test_every_trial_exports_to_short_code_with_no_loose_name(tmp_path):
    for trial in catalog.select():
        text = script(trial)
        assert "repros" not in text
        assert text.count("\n") < 230, trial.id
        (tmp_path / f"{trial.case.name}-{trial.id}.py").write_text(text)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_new_case_runs_and_exports_as_it_is(cli, suite):
    assert cli("new", "stale-mask").returncode == 0
    path = cli.folder / "stale_mask.py"
    results = [suite.run(trial) for trial in catalog.select([str(path)])]
    assert [result.outcome for result in results] == ["reproduced"] * 2 + ["clean"] * 3
    assert {result.case for result in results} == {"stale-mask"}
    assert "is at version 1" in str(run_exported(catalog.select_variant(str(path))[0], cli.folder))

    path.write_text(path.read_text() + "# my work\n")
    for arguments in (["new", "stale-mask"], ["new", "../up"], ["new", "uniformer-dpe"], ["export", path, "-o", path]):
        assert cli(*arguments).returncode == 2
    assert path.read_text().endswith("# my work\n")


def test_a_lambda_cannot_be_exported(tmp_path):
    template = (catalog.CASES.parent / "sharing" / "template.py").read_text()
    path = tmp_path / "case.py"
    path.write_text(template.replace("activation=out_of_place", "activation=lambda x: x"))
    with pytest.raises(WrongCall, match="use named functions"):
        script(catalog.select_variant(f"{path}:out-of-place")[0])
