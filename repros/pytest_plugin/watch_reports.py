"""What a finding does to a test's report."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import pytest

from repros.base.text import inert
from repros.explainer.findings import Record, describe


class ReprosWarning(UserWarning):
    """What a sound test might do on purpose."""


def text_of(records: Iterable[Record]) -> str:
    """The test's name is beside it already, and the option has another name here."""
    texts = (("warning: " if each.get("is_warning") else "") + describe({**each, "tests": []}) for each in records)
    return inert("\n\n".join(texts).replace("`--closely", "`--repros-closely"))


def fails_the_test(finding: Record) -> bool:
    """A test that passed expected whatever PyTorch raised. And many a test of a loss feeds it a NaN on purpose."""
    return bool(finding["silent"] or finding.get("ever_silent")) and not finding.get("passing")


def as_failure(findings: Iterable[Record]) -> pytest.ExceptionInfo[BaseException]:
    try:
        pytest.fail(text_of(findings), pytrace=False)
    except pytest.fail.Exception:
        return pytest.ExceptionInfo.from_current()


def lead_with(findings: Iterable[Record], report: pytest.TestReport) -> None:
    """The test's own failure stays, since it may have another cause."""
    text = text_of(findings)
    failure: Any = report.longrepr
    if getattr(failure, "reprcrash", None):
        failure.reprcrash.message = f"{text}\n\n{failure.reprcrash.message}"
        failure.addsection("repros explain", text)
    else:
        report.longrepr = f"{text}\n\n{failure}"


def warn(item: pytest.Item, record: Record) -> None:
    """Not by `warnings.warn`, which a project's `-W error` would turn into a failure."""
    place: dict[str, Any] = next(iter(record["places"]), {"file": str(item.path), "line": 0})
    message = warnings.WarningMessage(ReprosWarning(text_of([record])), ReprosWarning, place["file"], place["line"])
    recorded = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest", "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=recorded)
