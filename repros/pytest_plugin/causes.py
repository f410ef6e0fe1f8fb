"""Check that `explain` blames the line that a case marks, and no other."""

from __future__ import annotations

from types import EllipsisType

import pytest

from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN, within
from repros.explainer import Explanation
from repros.pytest_plugin import runner_of
from repros.pytest_plugin.runner import record_of
from repros.pytest_plugin.watch_reports import text_of
from repros.suite.catalog.trial import Trial
from repros.suite.results import Result

_STATISTICS = "batchnorm-stats-twice"  # any BatchNorm in a checkpoint gets this case's warning, and rightly


def check_cause(
    item: pytest.Item, trial: Trial, result: Result, kind: str | EllipsisType | None = ..., blames: bool | None = None
) -> None:
    """`kind` and `blames` override the `finding` and `blames` of the case's `Fails`. None expects no finding."""
    __tracebackhide__ = True
    runner = runner_of(item.config)
    machine = runner.suite.machine
    if not within(machine.packages["torch"], since=OLDEST_TORCH_TO_EXPLAIN):
        record_of(item)["unexplained"] = True
        return
    fails = trial.variant.expected_failure(trial.setup, machine.device, machine.packages)
    if kind is ...:
        kind = fails.finding if fails else None
    if blames is None:
        blames = fails is None or fails.blames

    explained, explanation = runner.run_or_skip(item, trial, explain=True), Explanation()
    for finding in explained.findings:
        explanation.add(finding, warning=finding.get("is_warning", False))
    record_of(item)["findings"] = explanation.findings
    if explained.outcome != result.outcome:
        pytest.fail(f"explain changed the outcome:\n{explained.account()}")

    warnings = [each for each in explanation.warnings if each["kind"] == kind or each["case"] != _STATISTICS]
    reported, wanted = explanation.findings + warnings, kind if result.outcome == "reproduced" else None
    if {finding["kind"] for finding in reported} != ({wanted} if wanted else set()):
        found = text_of(reported) or "nothing"
        pytest.fail(f"explain should find {wanted or 'nothing'}, and found {found}")
    for finding in reported:
        sources = [place["source"] for place in finding["places"]]
        if blames and not (sources and "# FAULT" in sources[0]):
            pytest.fail(f"explain did not blame a line marked # FAULT:\n{text_of([finding])}")
        if not blames and not all("# SAVED" in each or "# FAULT" in each for each in sources):
            pytest.fail(f"explain blamed an unmarked line:\n{text_of([finding])}")
