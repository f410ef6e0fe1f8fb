import shutil
from pathlib import Path

import pytest

from repros.suite import catalog

CASE = Path(__file__).with_name("hangs_and_crashes_case.py")


@pytest.mark.parametrize(
    ("variant", "outcome", "detail"),
    [
        ("reported", "reproduced", "`dist.barrier()`; rank 1 is in line"),
        ("finished", "reproduced", "`dist.barrier()`; rank 1 has finished"),
        ("raised", "error", "the real cause"),
        ("segfault", "reproduced", "was killed by SIGSEGV before it reported, in line"),
        ("exit", "reproduced", "rank 1 exited with code 7"),
        ("other-line", "error", "`ctypes.string_at(0)`"),
        ("other-signal", "error", "SIGSEGV"),
        ("other-words", "error", "exited with code 7"),
        ("gathers-alone", "reproduced", "full_tensor().sum().item()`; rank 1 has finished"),
        ("reference-crashes", "error", "after its training"),
        ("survives", "clean", "match the reference"),
    ],
)
def test_only_the_declared_hang_or_crash_is_a_reproduction(cpu_suite, variant, outcome, detail):
    for trial in catalog.select([f"{CASE}:{variant}"]):
        result = cpu_suite.run(trial)
        if result.outcome == "skipped":
            pytest.skip(result.detail)
        assert result.outcome == outcome, result.account()
        assert detail in result.detail


@pytest.mark.parametrize("variant", ["computing", "threaded", "child", "dozing", "stopped"])
def test_a_slow_rank_is_not_a_hang(cpu_suite, variant):
    result = cpu_suite.run(catalog.select([f"{CASE}:{variant}"])[0])
    assert result.outcome == "clean", result.account()


@pytest.mark.parametrize(
    ("variant", "place"), [("elsewhere", "`load()  # rank 1 is here`"), ("reference-hangs", "after its training")]
)
def test_a_hang_in_another_place_is_an_error_that_says_where(cpu_suite, variant, place):
    with cpu_suite.fork(slot=0) as impatient:
        impatient.timeout = 2
        result = impatient.run(catalog.select([f"{CASE}:{variant}"])[0])
    assert result.outcome == "error"
    assert "timed out" in result.detail and place in result.detail


def test_the_line_is_found_wherever_the_file_lies(cpu_suite, tmp_path):
    path = shutil.copy(CASE, tmp_path / 'café "案".py')
    assert cpu_suite.run(catalog.select([f"{path}:segfault"])[0]).outcome == "reproduced"
