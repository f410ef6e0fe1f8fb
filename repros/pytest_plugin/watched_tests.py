"""`--repros-explain`: watch each test apart, and fail the one that holds a fault."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

import pytest

from repros.base.errors import NoAnswer, WrongCall
from repros.base.text import inert, one_line
from repros.base.versions import installed
from repros.explainer import Explanation, detectors, require_torch
from repros.explainer.findings import Record, brief, id_of
from repros.explainer.job.outside import task_for
from repros.explainer.settings import Settings, steps
from repros.pytest_plugin import watch_reports
from repros.watch.job import section
from repros.watch.job.link import Message


@dataclass
class _Watch:
    """Of one test, from its first fixture of function scope to the end of its call."""

    item: pytest.Item
    allowed: set[str]
    is_wanted: bool
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    explanations: list[Explanation] = field(default_factory=list)
    announced: set[str] = field(default_factory=set)
    has_begun: bool = False
    has_ended: bool = False

    def unless_allowed(self, records: Iterable[Record]) -> list[Record]:
        return [each for each in records if each["kind"] not in self.allowed]


def _allowed(item: pytest.Item) -> set[str]:
    marks = list(item.iter_markers("repros_allow"))
    try:
        if any(mark.kwargs or not all(isinstance(kind, str) for kind in mark.args) for mark in marks):
            raise WrongCall('Give each kind as text, by position: repros_allow("overwritten").')
        return {kind for mark in marks for kind in detectors.chosen(mark.args or None)}
    except WrongCall as error:
        raise pytest.fail.Exception(f"repros_allow: {error}", pytrace=False) from None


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
        self._is_strict = given.repros_strict
        self._watch: _Watch | None = None
        self._shared: dict[Any, tuple[object, Explanation]] = {}  # by each wider fixture that is alive, with its value
        self._terminal = os.dup(2)  # pytest captures the original during a test
        config.add_cleanup(lambda: os.close(self._terminal))

    def _announce_hangs(self, explanation: Explanation) -> None:
        """A test whose ranks wait for each other may never end, and so never be reported."""
        if (watch := self._watch) is None:
            return
        for each in watch.unless_allowed(explanation.findings):
            if each["may_hang"] and id_of(each) not in watch.announced:
                watch.announced.add(id_of(each))
                text = f"\nrepros explain: {inert(one_line(watch.item.nodeid))}: {watch_reports.text_of([each])}\n"
                with contextlib.suppress(OSError):
                    os.write(self._terminal, text.encode(errors="replace"))

    def _start(self, stack: contextlib.ExitStack, cleanup: contextlib.ExitStack, children: bool) -> Explanation:
        explanation = Explanation()

        def on_message(message: Message) -> None:
            explanation.merge(message)
            self._announce_hangs(explanation)

        stack.enter_context(section.watching(task_for(self._settings), on_message, cleanup, children))
        return explanation

    def _begin(self) -> None:
        if (watch := self._watch) and watch.is_wanted and not watch.has_begun:
            watch.has_begun, cleanup = True, contextlib.ExitStack()
            watch.item.addfinalizer(cleanup.close)  # after the fixtures, such as monkeypatch, have put things back
            watch.explanations.append(self._start(watch.stack, cleanup, children=True))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not item.get_closest_marker("repros_case"):  # a case holds its fault on purpose
            allowed = _allowed(item)
            self._watch = _Watch(item, allowed, is_wanted=not allowed.issuperset(self._settings.kinds))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        """A wider fixture is watched by itself, and what is found counts against every test that uses it."""
        __tracebackhide__ = True
        if request.scope == "function":
            self._begin()
        if request.scope == "function" or (watch := self._watch) is None or watch.has_begun:
            return (yield)
        if not watch.is_wanted:
            value, explanation = (yield), Explanation()
            explanation.note(f"The fixture {fixturedef.argname} was not watched, as an unwatched test set it up.")
            self._shared[fixturedef] = value, explanation
            return value
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as stack:
            explanation = self._start(stack, cleanup, children=False)
            try:
                value = yield
            except BaseException:
                watch.explanations.append(explanation)
                raise
        self._shared[fixturedef] = value, explanation
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._shared.pop(fixturedef, None)

    def _of_shared_fixtures(self, item: pytest.Item) -> list[Explanation]:
        given = getattr(item, "funcargs", None) or {}
        alive = ((fixture.argname, value, found) for fixture, (value, found) in self._shared.items())
        return [found for name, value, found in alive if name in given and given[name] is value]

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
        explanation = Explanation()
        for part in [*self._of_shared_fixtures(item), *watch.explanations] if watch.is_wanted else []:
            explanation.merge(part.as_json())
        findings, failure = watch.unless_allowed(explanation.findings), None
        warnings = watch.unless_allowed(explanation.warnings)
        faults = list(filter(watch_reports.fails_the_test, findings))
        if self._is_strict:
            faults += [
                each | {"is_warning": True}
                for each in (*warnings, *findings)
                if each in warnings or each.get("passing")
            ]
        if call.excinfo is None and faults:
            failure = call.excinfo = watch_reports.as_failure(faults)

        report = yield

        if report.failed and findings and call.excinfo is not failure:  # unittest's own is put in only now
            watch_reports.lead_with(findings, report)
        unreported = [] if report.failed else findings
        warnings += [each for each in unreported if each.get("passing")]
        for each in warnings if failure is None or not self._is_strict else ():
            watch_reports.warn(item, each)
        report.repros_watch = {
            "is_watched": watch.is_wanted,
            "steps": explanation.steps,
            "faults": [brief(each) for each in findings if report.failed],
            "warnings": [brief(each) for each in warnings],
            "failed_by_warning": report.failed and failure is not None and not findings,
            "unreported": [brief(each) for each in unreported if not each.get("passing")],
            "allowed": [
                brief(each) for each in (*explanation.findings, *explanation.warnings) if each["kind"] in watch.allowed
            ],
            "notes": explanation.notes,
            "is_broken": explanation.is_broken,
        }
        return report

    def pytest_sessionfinish(self) -> None:
        if self._watch:  # it was interrupted
            self._watch.stack.close()
