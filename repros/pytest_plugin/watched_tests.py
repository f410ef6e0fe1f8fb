"""`--repros-explain`: watch each test apart, and fail the one that holds a fault."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import pytest

from repros.errors import NoAnswer, WrongCall
from repros.explainer import Explanation, detectors, require_torch
from repros.explainer.findings import Record, brief, describe, id_of
from repros.explainer.job import stretch
from repros.explainer.settings import Settings, steps
from repros.versions import installed


class ReprosWarning(UserWarning):
    """What a sound test might do on purpose."""


@dataclass
class _Watch:
    """Of one test, from its first fixture of function scope to the end of its call."""

    allowed: set[str]
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    explanation: Explanation | None = None
    has_ended: bool = False

    def unless_allowed(self, records: list[Record]) -> list[Record]:
        return [each for each in records if each["kind"] not in self.allowed]


def _allowed(item: pytest.Item) -> set[str]:
    try:
        return {kind for mark in item.iter_markers("repros_allow") for kind in detectors.chosen(mark.args or None)}
    except (WrongCall, AttributeError) as error:
        cause = error if isinstance(error, WrongCall) else 'Give each kind as text: repros_allow("overwritten").'
        raise pytest.fail.Exception(f"repros_allow: {cause}", pytrace=False) from None


def _text(record: Record) -> str:
    """The test's name is beside it already, and the option has another name here."""
    return describe({**record, "tests": []}).replace("`--closely", "`--repros-closely")


def _is_silent(finding: Record) -> bool:
    return bool(finding["silent"] or finding.get("ever_silent"))


def _lead_with(text: str, report: pytest.TestReport) -> None:
    """The test's own failure stays, since it may have another cause."""
    failure: Any = report.longrepr
    if getattr(failure, "reprcrash", None):
        failure.reprcrash.message = f"{text}\n\n{failure.reprcrash.message}"
        failure.addsection("repros explain", text)
    else:
        report.longrepr = f"{text}\n\n{failure}"


class WatchedTests:
    def __init__(self, config: pytest.Config) -> None:
        given = config.option
        try:
            self._settings = Settings(tuple(detectors.chosen(None, given.repros_ignore)), steps(given.repros_closely))
            require_torch(installed("torch"))
        except WrongCall as error:
            raise pytest.UsageError(str(error)) from None
        except NoAnswer as error:
            pytest.exit(str(error), error.exit_code)
        self._watch: _Watch | None = None
        self._name, self._announced = "", set[str]()
        self._terminal = os.dup(2)  # pytest captures the original during a test
        config.add_cleanup(lambda: os.close(self._terminal))

    def _announce_hangs(self, explanation: Explanation) -> None:
        """A test whose ranks wait for each other may never end, and so never be reported."""
        for each in self._watch.unless_allowed(explanation.findings) if self._watch else ():
            if each["kind"] == "collective-mismatch" and id_of(each) not in self._announced:
                self._announced.add(id_of(each))
                with contextlib.suppress(OSError):
                    os.write(self._terminal, f"\nrepros explain: {self._name}: {_text(each)}\n".encode())

    def _begin(self) -> None:
        if (watch := self._watch) and watch.explanation is None:
            watch.explanation = watch.stack.enter_context(stretch.watching(self._settings, self._announce_hangs))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        allowed = _allowed(item)
        # A case holds its fault on purpose.
        if not item.get_closest_marker("repros_case") and not allowed.issuperset(self._settings.kinds):
            self._watch, self._name, self._announced = _Watch(allowed), item.nodeid, set()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        if request.scope == "function":  # a wider one belongs to no single test
            self._begin()
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if (watch := self._watch) is None:
            return (yield)
        self._begin()
        try:
            return (yield)
        finally:
            watch.stack.close()
            watch.has_ended = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        watch = self._watch
        # A subtest reports in the midst of the call.
        if watch is None or not (watch.has_ended or (call.when == "setup" and call.excinfo)):
            return (yield)
        self._watch = None
        watch.stack.close()
        explanation = watch.explanation or Explanation()
        findings = watch.unless_allowed(explanation.findings)
        # Where PyTorch raised and the test passed even so, it expected that error.
        silent, failure = list(filter(_is_silent, findings)), None
        if silent and call.excinfo is None:
            try:
                pytest.fail("\n\n".join(map(_text, silent)), pytrace=False)
            except pytest.fail.Exception:
                failure = call.excinfo = pytest.ExceptionInfo.from_current()

        report = yield

        if report.failed and findings and call.excinfo is not failure:  # unittest's own is put in only now
            _lead_with("\n\n".join(map(_text, findings)), report)
        for each in watch.unless_allowed(explanation.warnings):
            self._warn(item, each)
        untold = [] if report.failed else list(map(brief, findings))
        told = {"steps": explanation.steps, "notes": explanation.notes, "untold": untold}
        report.repros_watch = told | {"has_fault": bool(findings and report.failed)}
        return report

    def _warn(self, item: pytest.Item, record: Record) -> None:
        """Not by `warnings.warn`, which a project's `-W error` would turn into a failure."""
        place: dict[str, Any] = next(iter(record["places"]), {"file": str(item.path), "line": 0})
        message = warnings.WarningMessage(ReprosWarning(_text(record)), ReprosWarning, place["file"], place["line"])
        recorded = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest", "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=recorded)

    def pytest_sessionfinish(self) -> None:
        if self._watch:  # it was interrupted
            self._watch.stack.close()
