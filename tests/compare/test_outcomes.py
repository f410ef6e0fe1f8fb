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


@pytest.mark.parametrize(
    "words",
    [pytest.param("unsteady faintly", marks=pytest.mark.slow), pytest.param("unsteady", marks=pytest.mark.sweep)],
)
def test_a_job_that_does_not_repeat_itself(compare, words):
    done = compare("--steps", "2", "--", PYTHON, "job.py", *words.split())
    assert (done.returncode, done.json["status"], done.json["repeats"]) == (1, "differs", False), done.stdout
    assert "does not repeat itself" in done.stdout
    assert done.json["difference"]["places"][0]["source"].endswith("# unsteady")


@pytest.mark.parametrize(
    ("both", "words", "side"),
    [
        pytest.param("", "unsteady", "second", marks=pytest.mark.slow),
        pytest.param("", "unsteady faintly", "second", marks=pytest.mark.sweep),
        pytest.param("unsteady faintly", "foreach", "first", marks=pytest.mark.sweep),
        pytest.param("unsteady faintly", "rate", "first", marks=pytest.mark.sweep),
    ],
)
def test_no_side_is_blamed_or_cleared_for_that(versus, both, words, side):
    done = versus(both, words, "--steps", "2")
    assert (done.returncode, done.json["status"], done.json["repeats"]) == (3, "error", False), done.stdout
    assert done.json["error"].startswith(f"the {side} command does not repeat itself")
    assert done.json["difference"]["places"][0]["source"].endswith("# unsteady")


@pytest.mark.sweep
def test_a_job_whose_rounding_differs_in_each_run_repeats_itself(compare, versus):
    done = compare("--steps", "6", "--", PYTHON, "job.py", "atomics")
    assert (done.returncode, done.json["status"], done.json["repeats"]) == (0, "rounding", True), done.stdout
    done = versus("atomics", "by-hand", "--steps", "6")
    assert (done.returncode, done.json["status"]) == (0, "rounding"), done.stdout
    done = versus("atomics", "late", "--steps", "14")
    assert (done.returncode, done.json["repeats"], done.json["difference"]["step"]) == (1, True, 12), done.stdout


FUSED = """import sys, torch
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])
for factor in (1, 1, float(sys.argv[1])):
    (model.train()(x, src_key_padding_mask=padding)[..., 0].sum() * factor).backward()
    optimizer.step()
    with torch.no_grad():
        model.eval()(x, src_key_padding_mask=padding)
"""


@pytest.mark.sweep
def test_a_fused_path_that_a_closer_look_turns_off_is_not_held_against_the_job(compare, cli):
    cli.write("fused.py", FUSED)
    done = compare("--", "python", "fused.py", "1", "--vs", "python", "fused.py", "2")
    assert (done.json["status"], done.json["repeats"]) == ("differs", True), done.stdout
    assert (done.json["difference"]["step"], done.json["difference"]["places"][0]["line"]) == (2, 6)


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
