"""Ways in which a subject can seem to change between two releases when it does not."""

import resource
from functools import partial

import pytest

pytestmark = pytest.mark.slow

PASS, FAIL = "pass", "raise RuntimeError('the real fault')"
TRAIN = ["--", "python", "-c", "import torch; torch.train()"]
KILLED, SEGFAULT = "import os; os.kill(os.getpid(), 9)", "import os; os.kill(os.getpid(), 11)"
HANDLED = """\
import traceback
try:
    raise RuntimeError('no flash attention here')
except RuntimeError:
    traceback.print_exc()
"""


def on_run(number, body):
    """Does `body` on that run of the whole bisection, whatever the release."""
    return f"print(file=open('runs', 'a'), flush=True)\nif len(open('runs').read()) == {number}: {body}"


@pytest.mark.parametrize("run", [1, 2], ids=["the old end", "the new end"])
def test_one_chance_kill_is_flakiness_and_no_boundary(history, repros, run):
    history(*[on_run(run, KILLED)] * 3)
    done = repros("bisect", *TRAIN)
    assert (done.returncode, done.json["status"], done.json["first_new"]) == (3, "ambiguous", None)
    assert done.json["unconfirmed"] == ["2.0.0" if run == 1 else "2.2.0"]
    assert "is flaky" in done.json["summary"]
    assert "1 of 5 runs: was killed by SIGKILL; 4 of 5 runs: passed" in done.json["summary"]
    assert "changed between" not in done.stdout
    assert len(done.json["probes"]) == 3


def test_a_subject_that_trips_over_its_own_leftovers_is_no_boundary(history, repros):
    history(*["import os; os.mkdir('checkpoints')"] * 2)
    assert repros("bisect", *TRAIN).json["unconfirmed"] == ["2.0.0"]


def test_a_subject_that_fails_every_other_time_is_no_boundary(history, repros):
    history(*["import os\nif os.path.exists('lock'): os.rmdir('lock'); raise SystemExit(2)\nos.mkdir('lock')"] * 2)
    assert "is flaky" in repros("bisect", *TRAIN).json["summary"]


def test_exceptions_that_main_turns_into_exit_code_1_are_told_apart(history, repros):
    history(PASS, HANDLED + "raise SystemExit(1)", HANDLED.replace("Runtime", "Value") + "raise SystemExit(1)")
    assert repros("bisect", *TRAIN).json["untested_between"] == ["2.1.0"]


def test_a_side_that_cannot_be_run_again_is_not_confirmed_and_not_called_flaky(history, repros):
    history(on_run(7, "raise SystemExit(125)"), on_run(0, PASS) + f"\n{FAIL}")
    done = repros("bisect", *TRAIN)
    assert (done.returncode, done.json["first_new"]) == (3, None)
    assert "could not be run again" in done.stdout
    assert "flaky" not in done.stdout


@pytest.mark.parametrize("command", [["bisect"], ["matrix", "--torch", "minors"]], ids=lambda words: words[0])
def test_a_log_that_cannot_be_written_is_not_the_subjects_failure(history, repros, cli, command):
    history(PASS, "print('chatter' * 100_000)")
    assert repros("matrix", "--torch", "minors", *TRAIN).returncode == 0  # which builds both
    done = cli(*command, *TRAIN, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert done.returncode == 3
    assert "repros met trouble on this machine" in done.stdout


@pytest.mark.parametrize(
    ("body", "cause", "match"),
    [
        ("open('/dev/full', 'wb', 0).write(b'x')", "a disk is full", "No space"),
        ("raise RuntimeError('cannot save') from OSError(28, 'No space left on device')", "a disk is full", "No space"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate')", "the GPU ran out of memory", "out of memory"),
    ],
)
def test_the_machines_trouble_is_untestable_unless_the_user_names_it(history, repros, body, cause, match):
    history(PASS, body)
    done = repros("bisect", *TRAIN)
    assert (done.returncode, done.json["probes"][1]["verdict"]) == (3, "untestable")
    assert cause in done.stdout
    assert repros("bisect", "--match", match, *TRAIN).json["status"] == "found"


def test_a_handled_traceback_does_not_make_two_deaths_alike(history, repros):
    history(HANDLED, HANDLED + KILLED, HANDLED + SEGFAULT)
    done = repros("bisect", *TRAIN)
    assert (done.returncode, done.json["status"]) == (3, "ambiguous")
    assert [probe["detail"] for probe in done.json["probes"][1:]] == ["was killed by SIGSEGV", "was killed by SIGKILL"]
    matched = repros("bisect", "--match", "flash attention", *TRAIN)
    assert [probe["verdict"] for probe in matched.json["probes"]] == ["old", "untestable", "untestable"]


@pytest.mark.parametrize("check", ["assert {}", "assert {}, 'they are not close'"])
def test_two_assertions_are_two_failures(index, repros, cli, check):
    for minor in range(8):
        index.add("torch", f"2.{minor}.0", f"MINOR = {minor}")
    lines = "import torch", check.format("torch.MINOR not in (3, 4)"), check.format("torch.MINOR < 6")
    cli.write("two.py", "\n".join(lines))
    done = repros("bisect", "--", "python", "two.py")
    assert (done.json["status"], done.json["last_old"], done.json["first_new"]) == ("found", "2.5.0", "2.6.0")


@pytest.mark.parametrize(("flags", "status"), [([], "ambiguous"), (["--confirm", "3"], "found")])
def test_a_coin_has_to_fall_right_ten_times(history, repros, flags, status):
    """It passes on the old end and fails on the new one, which then fails three more times, and no fourth."""
    history(*[on_run(0, PASS) + f"\nif 2 <= len(open('runs').read()) <= 5: {FAIL}"] * 2)
    assert repros("bisect", *flags, *TRAIN).json["status"] == status
