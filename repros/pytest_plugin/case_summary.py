"""Gather the case tests' results, for the terminal, the result file and the exit status."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from repros.base.errors import NoAnswer, WrongCall
from repros.base.text import inert, printable
from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN
from repros.explainer.findings import describe

if TYPE_CHECKING:
    from repros.suite.results import Result


def _outcome(record: dict[str, Any]) -> str:
    return "{outcome} ({detail})".format_map(record["result"]) if "result" in record else "no result"


class CaseSummary:
    """It is always registered, as xdist's controller cannot know whether a worker will find a case test."""

    def __init__(self, config: pytest.Config, needs_an_answer: bool) -> None:
        self._given, self._needs_an_answer = config.option, needs_an_answer
        self._records: dict[str, dict[str, Any]] = {}
        self._earlier: defaultdict[str, list[str]] = defaultdict(list)  # how each attempt ended that was run again
        self._run_again: set[str] = set()
        self._was_skipped: dict[str, bool] = {}
        self._save_error: WrongCall | None = None
        self._json = self._given.repros_json and self._given.repros_json.absolute()  # a test may change folder

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid
        if report.when == "setup" and name in self._run_again:
            self._run_again.remove(name)
            self._earlier[name].append(_outcome(self._records.pop(name, {})))
        if str(report.outcome) == "rerun":  # pytest-rerunfailures' word
            self._run_again.add(name)
        is_an_answer = "repros_case" in report.keywords or not self._given.repros_cases  # for the cases, only their own
        if is_an_answer and (report.when == "call" or report.skipped):
            self._was_skipped[name] = report.skipped
        if record := getattr(report, "repros_record", None):
            self._records[name] = record

    @cached_property
    def _results(self) -> list[Result]:
        """Read only once the last test has ended."""
        if not (records := sorted((name, each["result"]) for name, each in self._records.items() if "result" in each)):
            return []  # before the import, which a pytest that ran no case should not pay for
        from repros.suite.report.result_file import parse_result

        return [parse_result(result | {"earlier_attempts": self._earlier[name]}) for name, result in records]

    def _gathered(self, key: str) -> list[Any]:
        return [record[key] for _, record in sorted(self._records.items()) if key in record]

    @property
    def _skipped_all(self) -> bool:
        return self._needs_an_answer and set(self._was_skipped.values()) == {True}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        def say(text: str, **markup: bool) -> None:
            terminalreporter.write_line(inert(printable(text)), **markup)

        for name, record in sorted(self._records.items()) if self._given.repros_findings else ():
            for finding in record.get("findings", ()):
                terminalreporter.write_sep("-", name)
                say(describe(finding))
        if self._gathered("unexplained"):
            say(f"repros: causes not checked, as explain needs torch {OLDEST_TORCH_TO_EXPLAIN}")
        notices = [notice for result in self._results for notice in result.notices]
        for notice in dict.fromkeys([*self._gathered("leak"), *notices]):  # a run under `explain` may leak too
            say(f"repros: {notice}", yellow=True)
        for cause, tests in Counter(self._gathered("unanswered")).items():
            say(f"repros: {tests} of the tests got {cause}.", red=True)
        if self._skipped_all:
            cases = self._given.repros_cases
            what = "every case was skipped, so none" if cases else "everything was skipped, so nothing"
            say(f"repros: {what} was tested", red=True)
        if self._json and not self._results and not self._given.collectonly:
            say(f"repros: no case ran, so {self._json} was not written", yellow=True)
        if self._save_error:
            say(f"repros: {self._save_error}", red=True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == 0 and (self._gathered("unanswered") or self._skipped_all):
            session.exitstatus = NoAnswer.exit_code
        if self._json and self._results:
            from repros.suite.report import result_file
            from repros.suite.results import Batch

            batch = Batch(**self._gathered("batch")[0] | {"results": self._results})
            batch.conclude("pytest was interrupted" if session.exitstatus == pytest.ExitCode.INTERRUPTED else "")
            try:
                result_file.save(self._json, [batch])
            except WrongCall as error:  # pytest has yet to print its verdicts
                self._save_error, session.exitstatus = error, session.exitstatus or NoAnswer.exit_code
