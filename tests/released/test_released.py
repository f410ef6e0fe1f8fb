"""What users wrote and stored with an earlier release. The archive is that commit's own files:

git archive 8d23f13 -o tests/released/cases-8d23f13.zip repros/cases repros/suite/sharing/template.py
"""

import json
import zipfile
from pathlib import Path

import pytest

from repros import compat, harness
from repros.suite import catalog
from repros.suite.report import grid, result_file
from repros.suite.sharing.export import script

ARCHIVE = zipfile.ZipFile(Path(__file__).with_name("cases-8d23f13.zip"))
H200 = Path(__file__).parents[2] / "docs" / "h200-8d23f13.json"


@pytest.mark.parametrize("name", [n for n in ARCHIVE.namelist() if n.endswith(".py") and "__init__" not in n])
@pytest.mark.slow
def test_a_case_file_runs_and_exports_unchanged(cpu_suite, tmp_path, name):
    trials = catalog.select([ARCHIVE.extract(name, tmp_path)])
    results = [cpu_suite.run(trial, processes="kept") for trial in trials]
    assert [result.account() for result in results if result.surprise] == []
    assert any(result.outcome != "skipped" for result in results)
    assert "def one_rank" in script(trials[0])


def test_a_result_file_opens_whole(tmp_path):
    batches = result_file.load(H200)
    assert grid.arrange(batches).headline == "1 environment on cuda: 50 reproduced, 90 clean, 2 surprises"
    result_file.save(tmp_path / "again.json", batches)
    (stored,), (written,) = (json.loads(path.read_text())["runs"] for path in (H200, tmp_path / "again.json"))
    for old, new in zip(stored.pop("results"), written.pop("results"), strict=True):
        assert new == {**old, "processes": "fresh", "leak": "", "unanswered": False, "reused": ""}
    assert written == {**stored, "warnings": []}


def test_every_failure_that_the_h200_raised_fits_todays_signature():
    (batch,) = result_file.load(H200)
    raised = [r for r in batch.results if r.outcome != "clean" and not r.detail.startswith("no error")]
    assert sum(result.surprise for result in raised) == 2
    for result in raised:
        variant = catalog.find(result.case)[0].case.variant(result.variant)
        signature = variant.expected_failure(result.setup, "cuda", batch.packages).signature
        assert signature.is_raised([result.signature.partition(":")[0]], result.detail, result.setup.dtype), result.name


def test_the_public_names_are_there():
    names = """BF16 FP16 FULL FULL_REENTRANT NON_REENTRANT ONE_RANK PLAIN REENTRANT TWO_RANKS Case Fails NoGradient
    Notes Overwritten Package Raises Setup Variant WrongValues control failure fix"""
    assert set(names.split()) <= set(harness.__all__)
    names = """torch_since missing_on_cpu grad_scaler no_buffer_sync make_exact lazy_modules version_error set_version
    pop_dispatch_mode is_custom_op borrows_memory innermost_hooks checkpoint_input_keeper never_compile"""
    assert set(names.split()) <= set(vars(compat))
