"""Each change in `job.py` is found in its step and phase, on its line. Rounding is not."""

import sys

import pytest

pytestmark = pytest.mark.slow
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


def assert_found(done, word, step, phase):
    assert (done.returncode, done.json["status"]) == (1, "differs"), done.stdout
    difference = done.json["difference"]
    assert (difference["step"], difference["phase"]) == (step, phase), done.stdout
    assert any(word in each["source"].partition("  # ")[2].split() for each in difference["places"]), done.stdout
    assert difference["error"] > difference["rounding"]
    return difference


def assert_rounding(done, steps=20):
    assert (done.returncode, done.json["status"], done.json["steps"]) == (0, "rounding", steps), done.stdout
    assert done.json["difference"] is None
    assert done.json["began"]["places"]
    assert 0 < done.json["rounding"] < 0.05


@pytest.mark.end_to_end("compare")
def test_a_backward_is_named_by_its_function(versus):
    difference = assert_found(versus("", "function", "--steps", "2"), "function", 0, "backward")
    assert (difference["places"][0]["role"], difference["places"][0]["op"]) == ("first", "Doubled")
    assert "mix.weight" in difference["parameters"]
    assert "head.weight" not in difference["parameters"]
    assert difference["error"] == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize(
    ("both", "word", "step", "phase"),
    [
        ("workers", "shift", 0, "data"),
        ("closure", "rate", 0, "update"),
        pytest.param("", "init", 0, "start", marks=pytest.mark.sweep),
        pytest.param("", "activation", 0, "forward", marks=pytest.mark.sweep),
        pytest.param("", "stale", 1, "backward", marks=pytest.mark.sweep),
        pytest.param("", "mean", 0, "update", marks=pytest.mark.sweep),
        pytest.param("", "shift", 0, "data", marks=pytest.mark.sweep),
        pytest.param("bf16", "smoothing", 0, "forward", marks=pytest.mark.sweep),
        pytest.param("", "clip", 0, "update", marks=pytest.mark.sweep),
        pytest.param("", "decay", 0, "update", marks=pytest.mark.sweep),
        pytest.param("checkpoint", "function", 0, "backward", marks=pytest.mark.sweep),
    ],
)
def test_a_change_is_placed(versus, both, word, step, phase):
    assert_found(versus(both, word, "--steps", "3"), word, step, phase)


@pytest.mark.parametrize("both", ["", pytest.param("bf16", marks=pytest.mark.sweep)])
def test_a_change_after_rounding_has_set_in(versus, both):
    difference = assert_found(versus(both, "by-hand layout late"), "late", 12, "forward")
    assert (difference["places"][0]["op"], difference["places"][0]["module"]) == ("leaky_relu", "Net")
    assert difference["details"]["arguments"] == "negative_slope=0.1 against negative_slope=0.3"
    assert difference["rounding"] > 0


@pytest.mark.parametrize(
    ("both", "words"),
    [
        ("dropout", "by-hand layout foreach checkpoint"),
        pytest.param("bf16", "by-hand layout", marks=pytest.mark.sweep),
        pytest.param("", "bf16", marks=pytest.mark.sweep),
        pytest.param("", "by-hand compile", marks=pytest.mark.sweep),
    ],
)
def test_rounding_is_no_difference_even_under_adam(versus, both, words):
    assert_rounding(versus(both, words))


@pytest.mark.sweep
def test_compiled_code_is_placed_at_its_nearest_module(versus):
    done = versus("compile", "function", "--steps", "2")
    (place,) = (difference := done.json["difference"])["places"]
    assert (difference["phase"], place["op"], place["module"]) == ("backward", "compiled code", "Net.mix"), done.stdout
    assert "model(" in place["source"]


def test_a_collective_under_torchrun(versus):
    assert_found(versus("", "average", "--steps", "2", launcher=TORCHRUN), "average", 0, "collective")
