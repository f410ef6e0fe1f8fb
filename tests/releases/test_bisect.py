import shlex
import signal
from importlib import metadata
from pathlib import Path

import pytest

from repros.suite import catalog
from tests.releases.opening import handover

pytestmark = pytest.mark.slow

PASS, FAIL, SKIP = "pass", "raise RuntimeError('the real fault')", "raise SystemExit(125)"
OTHER = "raise ImportError('something else')"
TRAIN = ["--", "python", "-c", "import torch; torch.train()"]


def verdicts(done):
    return {probe["version"]: probe["verdict"] for probe in done.json["probes"]}


@pytest.mark.parametrize(("old", "new"), [(PASS, FAIL), (FAIL, PASS)], ids=["regression", "fix"])
def test_it_finds_a_change_either_way_and_words_it_for_a_report(history, repros, index, old, new):
    history(old, old, new)
    index.add("torch", "2.1.1", yanked=True)
    done = repros("bisect", *TRAIN)
    assert done.returncode == 0
    assert {"format": 1, "status": "found", "last_old": "2.1.0", "first_new": "2.2.0"}.items() <= done.json.items()
    assert list(verdicts(done).items()) == [("2.0.0", "old"), ("2.2.0", "new"), ("2.1.0", "old")]
    assert [probe["runs"] for probe in done.json["probes"]] == [1, 5, 5]
    for part in ("steps left", "(released 2024-01-03, Python 3.", "the real fault", "compare/commit1...commit2"):
        assert part in done.stdout
    assert any("the real fault" in Path(probe["log"]).read_text() for probe in done.json["probes"])
    again = shlex.split(done.json["summary"].rpartition("To repeat: ")[2].strip("`"))
    assert repros(*again[1:]).json["summary"] == done.json["summary"]


def test_it_steps_round_untestable_releases_and_lists_those_that_hide_the_boundary(history, repros):
    history(SKIP, PASS, None, SKIP, FAIL)
    done = repros("bisect", *TRAIN)
    assert (done.returncode, done.json["status"], done.json["untested_between"]) == (3, "ambiguous", ["2.2.0", "2.3.0"])
    assert "among 2.2.0, 2.3.0, 2.4.0" in done.stdout


def test_a_failure_of_another_kind_is_never_counted(history, repros):
    history(PASS, OTHER, FAIL)
    flagged, matched = repros("bisect", *TRAIN), repros("bisect", "--match", "real fault", *TRAIN)
    assert verdicts(flagged)["2.1.0"] == verdicts(matched)["2.1.0"] == "untestable"
    assert "2.1.0 behaves like neither end" in flagged.stdout
    assert "failed without matching --match (ImportError" in matched.stdout

    both_fail = repros("bisect", "--old", "2.1.0", *TRAIN)
    assert (both_fail.returncode, both_fail.json["status"]) == (3, "error")
    assert "Say which failure you mean with --match" in both_fail.stdout


def test_ends_that_agree_are_no_change(history, repros):
    history(PASS, FAIL, PASS)
    done = repros("bisect", *TRAIN)
    assert (done.returncode, done.json["status"], done.json["first_new"]) == (3, "no-change", None)


def test_untestable_ends_may_hide_a_change(history, repros):
    history(PASS, PASS, SKIP, None)
    done = repros("bisect", *TRAIN)
    assert (done.returncode, done.json["status"], done.json["untested_between"]) == (3, "ambiguous", ["2.2.0", "2.3.0"])
    assert "may lie among the untestable 2.2.0, 2.3.0" in done.json["summary"]


def test_failures_with_no_exception_are_told_apart_by_their_last_words(history, repros):
    history(PASS, "raise SystemExit('no config')", "raise SystemExit('wrong gradient')")
    (warning,) = repros("bisect", *TRAIN).json["warnings"]
    assert "2.1.0 was counted as new, but its output ends differently" in warning


def test_a_signal_with_no_name_is_a_failure(history, repros):
    history(PASS, "import os; os.kill(os.getpid(), 40)")
    assert repros("bisect", *TRAIN).json["probes"][1]["detail"] == "was killed by signal 40"


@pytest.mark.parametrize("command", [["bisect"], ["matrix", "--torch", "latest"]])
def test_the_script_is_never_overwritten_with_results(repros, cli, command):
    script = cli.write("train.py", "pass")
    assert repros(*command, "--json", "train.py", "--", "python", "./train.py").returncode == 2
    assert script.read_text() == "pass"


def test_repeating_exposes_a_flaky_subject(history, repros):
    history(PASS, "import os; os.mkdir('once')", FAIL)
    done = repros("bisect", "--repeat", "2", *TRAIN)
    assert done.json["status"] == "ambiguous"
    assert "2.1.0: the subject is flaky" in done.stdout


def test_killing_the_bisection_ends_its_subject(history, cli, eventually, is_gone):
    child = "c = subprocess.Popen(['sleep', '600'], env={})"
    history(
        f"import os, subprocess; {child}; print(os.getpid(), c.pid, file=open('pids', 'w'), flush=True); c.wait()", PASS
    )
    pids = cli.write("pids", "")
    with cli.start("bisect", *TRAIN) as process:
        eventually(lambda: pids.read_text().endswith("\n"))
        process.send_signal(signal.SIGKILL)
    eventually(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()), 60)


def test_a_hung_subject_is_ended_with_all_its_children(history, repros, cli, eventually, is_gone):
    child = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    history(PASS, f"import subprocess; c = {child}; print(c.pid, file=open('child', 'w'), flush=True); c.wait()")
    done = repros("bisect", "--timeout", "2", *TRAIN)
    assert [probe["detail"] for probe in done.json["probes"]] == ["passed", "timed out"]
    eventually(lambda: is_gone(int((cli.folder / "child").read_text())), 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a case"),
        (["uniformer-dpe", *TRAIN], "either a case, or a command"),
        (["--explain", "uniformer-dpe"], "--explain is for a command"),
        (["--explain", "--match", "x", *TRAIN], "Give one of them"),
        (["--match", "[", *TRAIN], "not a regular expression"),
        (["--", "python", "absent.py"], "absent.py does not exist"),
        (["--", "pytest"], "install the program with --with"),
        (["--old", "2.1.0", "--new", "2.0.0", *TRAIN], "comes before --new"),
        (["--torch", "2.0.0", *TRAIN], "use --old and --new"),
        (["--package", "absent", *TRAIN], "no package named 'absent'"),
        (["--package", "diffusers", "flux2-checkpoint"], "Name a variant that does: diffusers"),
    ],
)
def test_a_wrong_call_says_what_to_change(history, repros, arguments, message):
    history(PASS, FAIL)
    done = repros("bisect", *arguments)
    assert done.returncode == 2
    assert message in done.stdout


def test_a_case_is_judged_by_its_outcome_while_torch_is_held(index, repros, cli):
    """In a worker the torch wheel hands over to the installed torch, and a library's release mends the case."""
    index.add("torch", metadata.version("torch"), handover('"repros.suite.worker" in sys.modules'), date="2025-01-01")
    index.add("layers", "1.0", "def shift(x): return x.add_(1)", requires=["torch"])
    index.add("layers", "2.0", "def shift(x): return x + 1", requires=["torch"])
    text = (catalog.CASES.parent / "suite" / "new" / "template.py").read_text()
    text = text.replace("gate += 1", "gate = __import__('layers').shift(gate)").replace("Case, ", "Case, Package, ")
    cli.write("mine.py", text.replace('"overwritten")],', '"overwritten")], needs=[Package("layers")],'))
    done = repros("bisect", "mine.py", "--package", "layers")
    assert (done.returncode, done.json["last_old"], done.json["first_new"]) == (0, "1.0", "2.0")
    assert [probe["detail"].partition(":")[0] for probe in done.json["probes"]] == ["reproduced", "clean"]
    assert "held fixed" in done.stdout
