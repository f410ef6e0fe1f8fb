import signal
from functools import partial

import pytest

pytestmark = pytest.mark.slow


def test_a_release_that_does_not_install_is_untested_and_the_exit_code_says_so(index, repros):
    index.add("torch", "2.0.0+cpu")
    index.add("torch", "2.1.0", None)
    done = repros("matrix", "--torch", "minors", "--", "python", "-c", "import torch")
    assert done.returncode == 3
    assert "2.1.0 untested: it does not install" in done.stdout
    tested, untested = done.json["runs"]
    assert (tested["packages"], tested["device"]) == ({"torch": "2.0.0+cpu"}, "cpu")
    assert ([result["outcome"] for result in tested["results"]], untested["results"]) == (["clean"], [])


def test_a_missing_module_is_no_reproduction(index, repros):
    index.add("torch", "2.0.0")
    (run,) = repros("matrix", "--torch", "latest", "--", "python", "-m", "pytest").json["runs"]
    assert run["results"][0]["outcome"] == "error"


@pytest.mark.parametrize("match", [[], ["--match", "waiting"]])
def test_a_time_out_is_no_reproduction(index, repros, match):
    index.add("torch", "2.0.0")
    done = repros(
        "matrix", "--torch", "latest", "--timeout", "0.5", *match, "--", "sh", "-c", "echo waiting; sleep 600"
    )
    (result,) = done.json["runs"][0]["results"]
    assert (done.returncode, result["outcome"]) == (1, "error")
    assert result["detail"].startswith("timed out")


def test_a_failure_is_seen_under_a_parent_that_ignores_its_children(index, cli):
    index.add("torch", "2.0.0")
    ignore = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    done = cli("matrix", "--torch", "latest", "--", "python", "-c", "raise SystemExit(7)", preexec_fn=ignore)
    assert done.returncode == 1
    assert "exited with code 7" in done.stdout
