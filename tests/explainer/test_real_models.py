from pathlib import Path

import pytest

from repros.suite import catalog

pytestmark = pytest.mark.slow

TRIALS = [
    t for t in catalog.select([str(Path(__file__).with_name("real_models_case.py"))]) if t.variant.role == "control"
]


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.id)
def test_three_steps_under_ddp_autocast_and_checkpointing_raise_no_alarm(trial, run_or_skip):
    result = run_or_skip(trial, explain=True, processes="kept")
    assert [each for each in result.findings if not each.get("is_warning")] == []
    assert {each["case"] for each in result.findings} <= {"batchnorm-stats-twice"}
    assert result.outcome == "clean", result.account()  # the gradients of an unwatched reference
