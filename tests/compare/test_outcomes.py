"""Jobs that are the same, that do not repeat, and that cannot be compared."""

import sys

import pytest

PYTHON = sys.executable


@pytest.mark.slow
def test_a_job_that_sets_no_seed_gets_the_same_one(compare):
    done = compare("--steps", "6", "--", PYTHON, "job.py", "unseeded", "draws", "workers", "dropout")
    assert (done.returncode, done.json["status"], done.json["steps"]) == (0, "same", 6), done.stdout
    assert (done.json["format"], done.json["repeats"]) == (1, True)
    assert "sets no seed" in done.json["notes"][0]


@pytest.mark.slow
def test_a_seed_that_is_set_ahead_of_importing_torch_is_kept(compare, cli):
    script = "import random, sys\nrandom.seed(int(sys.argv[1]))\nimport torch\nw = torch.ones(1, requires_grad=True)\n"
    cli.write("seeded.py", script + "x = torch.tensor(random.random())\n(w * x).sum().backward()\n")
    done = compare("--", "python", "seeded.py", "1", "--vs", "python", "seeded.py", "2")
    assert (done.json["difference"]["phase"], done.json["difference"]["places"][0]["line"]) == ("data", 5), done.stdout


@pytest.mark.sweep
def test_a_job_that_does_not_repeat_itself(compare):
    done = compare("--steps", "2", "--", PYTHON, "job.py", "unsteady")
    assert (done.returncode, done.json["status"], done.json["repeats"]) == (1, "differs", False)
    assert "does not repeat itself" in done.stdout
    assert done.json["difference"]["places"][0]["source"].endswith("# unsteady")


@pytest.mark.slow
def test_no_side_is_blamed_for_that(versus):
    done = versus("", "unsteady", "--steps", "2")
    assert (done.returncode, done.json["status"], done.json["repeats"]) == (3, "error", False)
    assert done.json["error"].startswith("the second command does not repeat itself")
    assert done.json["difference"]["places"][0]["source"].endswith("# unsteady")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "says"),
    [
        ("fails", ["the second command failed", "KeyError: 'no such batch'"]),
        ("wider", ["cannot be aligned", "only the first command trains mix.weight [16, 288]"]),
        ("short", ["cannot be aligned", "took 6 steps", "--steps 4"]),
    ],
)
def test_runs_that_cannot_be_compared(versus, word, says):
    done = versus("", word, "--steps", "6")
    assert (done.returncode, done.json["status"]) == (3, "error")
    assert [each for each in says if each not in done.json["error"]] == []


@pytest.mark.sweep
def test_a_shell_script_that_runs_two_jobs_and_hides_their_exit_codes(compare, cli):
    cli.write("train.sh", f'{PYTHON} job.py short | cat\nPYTHONPATH=$PYTHONPATH:. {PYTHON} job.py short "$@" | cat\n')
    done = compare("--steps", "6", "--", "bash", "train.sh", "--vs", "bash", "train.sh", "rate")
    assert (done.json["difference"]["step"], done.json["difference"]["phase"]) == (4, "update"), done.stdout
    done = compare("--", "bash", "train.sh", "fails")
    assert "the first run failed: it ran a Python that raised KeyError" in done.json["error"]


@pytest.mark.sweep
def test_steps_whose_tensors_do_not_fit_are_not_called_rounding(versus, monkeypatch):
    monkeypatch.setattr("repros.compare.closer.MOST_ROOM", 30_000)
    done = versus("", "by-hand layout late")
    assert done.returncode == 3
    assert "Set TMPDIR to a larger disk" in done.json["error"]


def test_a_command_that_takes_no_step(compare):
    done = compare("--", PYTHON, "-c", "pass")
    assert (done.returncode, done.json["status"]) == (3, "error")
    assert "the first run took no training step" in done.stdout


def test_a_command_that_outlasts_its_time(compare):
    assert "still running after 0.2 s" in compare("--timeout", "0.2", "--", "sleep", "60").json["error"]


def test_a_secret_stays_out_of_an_error(compare):
    done = compare("--", PYTHON, "-c", "import sys; sys.exit(str(sys.argv))", "--hf-token", "s3cr3tvalue")
    assert "'--hf-token', 'REDACTED'" in done.json["error"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "Give one command"),
        (["--", "python", "job.py", "--vs"], "Give one command"),
        (["--", "python", "job.py", "--vs", "a", "--vs", "b"], "Give one command"),
        (["--", "missing.py"], "There is no script at missing.py"),
        (["--with", "timm", "--", "python", "job.py"], "Give --torch too"),
        (["--json", "job.py", "--", "python", "job.py"], "would overwrite an input"),
    ],
)
def test_a_wrong_call(compare, arguments, says):
    done = compare(*arguments)
    assert (done.returncode, done.json) == (2, None)
    assert says in done.stdout
