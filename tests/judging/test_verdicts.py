import json
import signal
from pathlib import Path

import pytest

from repros.suite import catalog

CASE = str(Path(__file__).with_name("misbehaving_case.py"))


def trial(variant):
    return catalog.select([f"{CASE}:{variant}"])[0]


@pytest.mark.parametrize(
    ("variant", "detail"),
    [
        ("unrelated", "RuntimeError: out of memory"),
        ("unrelated-on-one-rank", "RuntimeError: out of memory"),
        ("on-one-rank", "only some ranks raised"),
        ("wrong-type", "ValueError: the reported failure"),
        ("wrong-shape", "inplace operation"),
        ("wrong-versions", "inplace operation"),
        ("wrong-dtype", "inplace operation"),
        ("wrong-node", "inplace operation"),
        ("unpredicted", "weight is 100.00% off"),
        ("other-missing", "bias has no gradient"),
        ("other-note", "seen is 'other', not 'right'"),
        ("wrong-gradient", "weight is 0.10% off"),
        ("zero-gradient", "every gradient is zero"),
        ("overflow", "is not finite"),
        ("no-step", "did not step Linear"),
        ("diverging", "ranks 0 and 1 disagree"),
        ("broken-reference", "a reference raised RuntimeError"),
        ("crash", "rank 1 was killed by SIGSEGV"),
        ("slow-crash", "rank 1 was killed by SIGKILL"),
        ("exit", "rank 0 exited with code 0"),
    ],
)
def test_only_the_signature_or_the_reference_will_do(cpu_suite, variant, detail):
    result = cpu_suite.run(trial(variant))
    assert (result.outcome, result.surprise) == ("error", True)
    assert detail in result.detail
    assert cpu_suite.run(trial("sound")).outcome == "clean"  # it cost one result


def test_kept_ranks_that_crash_are_replaced(cpu_suite):
    crashed, sound = (cpu_suite.run(trial(variant), processes="kept") for variant in ("crash", "sound"))
    assert (crashed.outcome, crashed.processes, crashed.leak) == ("error", "fresh", "")
    assert (sound.outcome, sound.processes) == ("clean", "kept")


@pytest.mark.parametrize(
    ("variant", "seen", "expected"), [("gone", "clean", "reproduced"), ("back", "reproduced", "clean")]
)
def test_a_surprise_goes_both_ways(cpu_suite, variant, seen, expected):
    result = cpu_suite.run(trial(variant))
    assert (result.outcome, result.expected, result.surprise) == (seen, expected, True)


def test_a_skip_says_what_it_needs(cpu_suite):
    result = cpu_suite.run(trial("absent-package"))
    assert (result.outcome, result.detail) == ("skipped", "needs absent-package 1.0 or later (found none)")


def test_ranks_listen_on_loopback_only(cpu_suite):
    result = cpu_suite.run(trial("reported"))
    assert result.outcome == "reproduced"
    assert result.detail == "the reported failure ['127.0.0.1']"


@pytest.mark.slow
def test_a_hang_or_a_dead_worker_costs_one_result(cpu_suite):
    with cpu_suite.fork(slot=0) as impatient:
        impatient.timeout = 2
        hung = impatient.run(trial("hang"), processes="kept")
        assert (hung.outcome, hung.processes, hung.leak) == ("error", "fresh", "")
        assert "timed out" in hung.detail
        assert "misbehaving_case.py" in hung.traceback
        impatient.timeout = cpu_suite.timeout
        assert impatient.run(trial("dead-worker")).outcome == "error"
        assert impatient.run(trial("sound")).outcome == "clean"


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 1), (signal.SIGKILL, 2)], ids=["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_an_interrupted_run_leaves_no_process_and_no_file(cli, eventually, is_gone, number, workers):
    hanging, scratch = cli.write("hanging", ""), cli.folder / "tmp"
    scratch.mkdir()
    cli.variables |= {"HANGING": str(hanging), "TMPDIR": str(scratch)}
    with cli.start("run", f"{CASE}:sound", f"{CASE}:hang", "-n", workers, "--json", "out.json") as process:
        pids = eventually(lambda: hanging.read_text().split())
        process.send_signal(number)
    eventually(lambda: all(is_gone(int(pid)) for pid in pids), 20)
    eventually(lambda: not list(scratch.glob("repros-*")), 20)
    if number == signal.SIGINT:
        assert process.returncode == 130
        (batch,) = json.loads((cli.folder / "out.json").read_text())["runs"]
        assert (len(batch["results"]), batch["untested"]) == (1, "the run stopped after 1 of 2 setups")


def test_a_surprise_shows_both_sides_the_traceback_and_a_rerun_line(repros_run):
    done = repros_run(f"{CASE}:unrelated", "--device", "cpu")
    assert done.returncode == 1
    assert "expected: reproduced (RuntimeError: the reported failure)" in done.stdout
    assert "seen:     error (RuntimeError: out of memory)" in done.stdout
    assert 'raise RuntimeError("out of memory")' in done.stdout
    assert f"{catalog.CASES.parent}/" not in done.stdout
    assert f"repros run {CASE}:unrelated --setup fp32 --device cpu" in done.stdout


def test_a_run_that_skips_everything_has_no_answer(repros_run):
    done = repros_run(f"{CASE}:absent-package")
    assert done.returncode == 3
    assert "Everything was skipped" in done.stdout
