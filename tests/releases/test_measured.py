import pytest

pytestmark = pytest.mark.slow
TRAIN = ["--", "python", "-c", "import torch; torch.train()"]
COSTS = {"time": "import time; time.sleep(0.6)", "memory": "held = b'x' * 200_000_000"}


@pytest.mark.parametrize("measure", COSTS)
def test_a_cost_is_bisected(history, repros, measure):
    history("pass", "pass", COSTS[measure], COSTS[measure])
    done = repros("bisect", "--measure", measure, "--confirm", "1", *TRAIN)
    assert (done.returncode, done.json["last_old"], done.json["first_new"]) == (0, "2.1.0", "2.2.0"), done.stdout
    assert f"--measure {measure}" in done.json["summary"]


@pytest.mark.parametrize("measure", COSTS)
def test_the_cost_of_importing_torch_is_left_out(index, repros, measure):
    index.add("torch", "2.0.0", "def train(): pass")
    index.add("torch", "2.1.0", f"{COSTS[measure]}\ndef train(): pass")
    done = repros("bisect", "--measure", measure, *TRAIN)
    assert (done.returncode, done.json["status"]) == (3, "no-change"), done.stdout
    assert "taken for noise" in done.json["summary"]


def test_a_change_within_the_noise_is_none(history, repros):
    noisy = "print(file=open('runs', 'a'), flush=True)\nheld = b'x' * 50_000_000 * ({} + len(open('runs').read()) % 5)"
    history(noisy.format(0), noisy.format(2))
    assert repros("bisect", "--measure", "memory", *TRAIN).json["status"] == "no-change"


def test_a_cost_that_grows_in_stages_has_no_one_boundary(history, repros):
    history(*(f"held = b'x' * {each}_000_000" for each in (1, 150, 300)))
    done = repros("bisect", "--measure", "memory", *TRAIN)
    assert (done.json["status"], done.json["untested_between"]) == ("ambiguous", ["2.1.0"])


def test_a_command_that_fails_is_not_measured(history, repros):
    history("pass", "raise KeyError")
    done = repros("bisect", "--measure", "time", *TRAIN)
    assert done.json["status"] == "error"
    assert "nothing to measure" in done.stdout
