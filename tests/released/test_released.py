"""What users wrote and stored with an earlier release. The results are a sample of one run on a GPU."""

import json
from pathlib import Path

from repros import harness
from repros.suite import catalog
from repros.suite.export import script
from repros.suite.report import grid, result_file

CASE = Path(__file__).with_name("documented_case.py")
STORED = Path(__file__).with_name("cuda-results.json")


def test_a_documented_case_file_runs_and_exports(cpu_suite):
    trials = catalog.select([str(CASE)])
    results = [cpu_suite.run(trial, processes="kept") for trial in trials]
    assert [result.account() for result in results if result.surprise] == []
    assert {result.outcome for result in results} >= {"reproduced", "clean"}
    assert "grown += 1  # FAULT" in script(trials[0])


def test_a_result_file_opens_whole(tmp_path):
    batches = result_file.load(STORED)
    assert grid.arrange(batches).headline == "1 environment on cuda: 15 reproduced, 3 clean, 1 surprise"
    result_file.save(tmp_path / "again.json", batches)
    (stored,), (written,) = (json.loads(path.read_text())["runs"] for path in (STORED, tmp_path / "again.json"))
    for old, new in zip(stored.pop("results"), written.pop("results"), strict=True):
        assert new == {**old, "processes": "fresh", "leak": "", "unanswered": False, "reused": ""}
    assert written == {**stored, "warnings": []}


def test_every_failure_that_the_gpu_raised_fits_todays_signature():
    (batch,) = result_file.load(STORED)
    raised = [r for r in batch.results if r.outcome != "clean" and not r.detail.startswith("no error")]
    assert sum(result.surprise for result in raised) == 1
    for result in raised:
        variant = catalog.find(result.case)[0].case.variant(result.variant)
        signature = variant.expected_failure(result.setup, "cuda", batch.packages).signature
        assert signature.is_raised([result.signature.partition(":")[0]], result.detail, result.setup.dtype), result.name


def test_the_public_names_are_there():
    names = """BF16 COMPILED FP16 FSDP FULL FULL_FSDP FULL_REENTRANT NON_REENTRANT ONE_RANK PLAIN REENTRANT TWO_RANKS
    Case Crashes Fails Hangs NoGradient NonFinite Notes Overwritten Package Raises ReplicasPart Setup SkippedStep
    SmallStep Variant WrongGradient WrongValues control failure fix"""
    assert set(names.split()) <= set(harness.__all__)
