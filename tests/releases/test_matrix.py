import json
import signal
from functools import partial

import pytest

SUBJECT = """\
import pathlib, time, torch
with open("ran", "a") as log:
    print(torch.__version__, file=log)
while torch.__version__ == "2.1.0" and pathlib.Path("stall").exists():
    time.sleep(0.05)
"""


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


@pytest.mark.parametrize("change", [None, "an edit", "--fresh"])
def test_an_interrupted_run_keeps_its_results_and_resumes(index, repros, cli, eventually, change):
    for version in ("2.0.0", "2.1.0"):
        index.add("torch", version)
    cli.write("subject.py", SUBJECT)
    ran, stall = cli.write("ran", ""), cli.write("stall", "")
    arguments = ["--torch", "minors", "--", "python", "subject.py"]
    with cli.start("matrix", "--json", "part.json", *arguments) as process:
        eventually(lambda: "2.1.0" in ran.read_text())
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert [len(run["results"]) for run in json.loads((cli.folder / "part.json").read_text())["runs"]] == [1, 0]

    stall.unlink()
    if change == "an edit":
        cli.write("package/helper.py", "")
    ran.write_text("")
    assert repros("matrix", *["--fresh"] * (change == "--fresh"), *arguments).returncode == 0
    assert ran.read_text().split() == (["2.0.0", "2.1.0"] if change else ["2.1.0"])
    ran.write_text("")
    repros("matrix", *arguments)  # a finished run is measured again
    assert ran.read_text().split() == ["2.0.0", "2.1.0"]


def test_a_failure_is_seen_under_a_parent_that_ignores_its_children(index, cli):
    index.add("torch", "2.0.0")
    ignore = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    done = cli("matrix", "--torch", "latest", "--", "python", "-c", "raise SystemExit(7)", preexec_fn=ignore)
    assert done.returncode == 1
    assert "exited with code 7" in done.stdout
