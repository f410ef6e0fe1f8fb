"""`--repros-explain`: watch each test apart, and fail the one that holds a fault."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

import pytest

from repros.base.errors import NoAnswer, WrongCall
from repros.base.versions import installed
from repros.explainer import Explanation, detectors, require_torch
from repros.explainer.findings import Record, brief, id_of
from repros.explainer.settings import Settings, steps
from repros.pytest_plugin import telling
from repros.watch.job import stretch


@dataclass
class _Watch:
    """Of one test, from its first fixture of function scope to the end of its call."""

    item: pytest.Item
    allowed: set[str]
    is_wanted: bool
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    explanations: list[Explanation] = field(default_factory=list)
    announced: set[str] = field(default_factory=set)
    refusal: str = ""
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


def _joined(explanations: Iterable[Explanation]) -> Explanation:
    whole = Explanation()
    for each in explanations:
        whole.steps += each.steps
        for record in each.findings:
            whole.add(record)
        for record in each.warnings:
            whole.add(record, warning=True)
        for note in each.notes:
            whole.note(note)
    return whole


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
        self._shared: dict[Any, tuple[object, Explanation]] = {}  # by each wider fixture that is alive, with its value
        self._terminal = os.dup(2)  # pytest captures the original during a test
        config.add_cleanup(lambda: os.close(self._terminal))

    def _announce_hangs(self, explanation: Explanation) -> None:
        """A test whose ranks wait for each other may never end, and so never be reported."""
        if (watch := self._watch) is None:
            return
        for each in watch.unless_allowed(explanation.findings):
            if each["kind"] == "collective-mismatch" and id_of(each) not in watch.announced:
                watch.announced.add(id_of(each))
                text = f"\nrepros explain: {watch.item.nodeid}: {telling.text_of([each])}\n"
                with contextlib.suppress(OSError):
                    os.write(self._terminal, text.encode(errors="replace"))

    def _start(
        self, watch: _Watch, stack: contextlib.ExitStack, lingering: contextlib.ExitStack, children: bool
    ) -> Explanation:
        try:
            return stack.enter_context(stretch.watching(self._settings, self._announce_hangs, lingering, children))
        except NoAnswer as error:  # told in the call, as pytest cannot recover from a failure ahead of a fixture
            watch.refusal = f"repros: {error}\nAllow those, as pytest-socket does with --allow-unix-socket."
            return Explanation()

    def _begin(self) -> None:
        if (watch := self._watch) and watch.is_wanted and not watch.has_begun:
            watch.has_begun, lingering = True, contextlib.ExitStack()
            watch.item.addfinalizer(lingering.close)  # after the fixtures, such as monkeypatch, have put things back
            watch.explanations.append(self._start(watch, watch.stack, lingering, children=True))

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
        with contextlib.ExitStack() as lingering, contextlib.ExitStack() as stack:
            explanation = self._start(watch, stack, lingering, children=False)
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
            if watch.refusal:
                pytest.fail(watch.refusal, pytrace=False)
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
        explanation = _joined([*self._of_shared_fixtures(item), *watch.explanations] if watch.is_wanted else [])
        findings, failure = watch.unless_allowed(explanation.findings), None
        if call.excinfo is None and (faults := list(filter(telling.fails_the_test, findings))):
            failure = call.excinfo = telling.as_failure(faults)

        report = yield

        if report.failed and findings and call.excinfo is not failure:  # unittest's own is put in only now
            telling.lead_with(findings, report)
        untold = [] if report.failed else findings
        for each in [*watch.unless_allowed(explanation.warnings), *(each for each in untold if each.get("passing"))]:
            telling.warn(item, each)
        report.repros_watch = {
            "is_watched": watch.is_wanted,
            "steps": explanation.steps,
            "faults": [brief(each) for each in findings if report.failed],
            "untold": [brief(each) for each in untold if not each.get("passing")],
            "allowed": [brief(each) for each in explanation.findings if each["kind"] in watch.allowed],
            "notes": explanation.notes,
        }
        return report

    def pytest_sessionfinish(self) -> None:
        if self._watch:  # it was interrupted
            self._watch.stack.close()
