"""Gather the case tests' results, for the terminal, the result file and the exit status."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pytest

from repros import files
from repros.errors import NoAnswer, WrongCall
from repros.explainer.findings import describe
from repros.results import Batch
from repros.text import printable
from repros.versions import OLDEST_TORCH_TO_EXPLAIN


class CaseSummary:
    """It is always registered, as xdist's controller cannot know whether a worker will find a case test."""

    def __init__(self, config: pytest.Config, needs_an_answer: bool) -> None:
        self._given, self._needs_an_answer = config.option, needs_an_answer
        self._records: dict[str, dict[str, Any]] = {}
        self._ran = self._skipped = False
        self._json = self._given.repros_json and self._given.repros_json.absolute()  # a test may change folder
        try:
            files.check_writable(self._json)
        except WrongCall as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "repros_case" in report.keywords or not self._given.repros_cases:  # other tests cannot answer for the cases
            self._ran |= report.when == "call" and not report.skipped
            self._skipped |= report.skipped
        if record := getattr(report, "repros_record", None):
            self._records[report.nodeid] = record

    def _gathered(self, key: str) -> list[Any]:
        return [record[key] for _, record in sorted(self._records.items()) if key in record]

    @property
    def _skipped_all(self) -> bool:
        return self._needs_an_answer and self._skipped and not self._ran

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        say = terminalreporter.write_line
        for name, record in sorted(self._records.items()) if self._given.repros_findings else ():
            for finding in record.get("findings", ()):
                terminalreporter.write_sep("-", name)
                say(describe(finding))
        if self._gathered("unexplained"):
            say(f"repros: causes not checked, as explain needs torch {OLDEST_TORCH_TO_EXPLAIN}")
        for notice in self._gathered("leak"):
            say(f"repros: {printable(notice)}", yellow=True)
        for cause, tests in Counter(self._gathered("unanswered")).items():
            say(f"repros: {tests} of the tests got {cause}.", red=True)
        if self._skipped_all:
            what = (
                "every case was skipped, so none" if self._given.repros_cases else "everything was skipped, so nothing"
            )
            say(f"repros: {what} was tested", red=True)
        if self._json and not self._gathered("result") and not self._given.collectonly:
            say(f"repros: no case ran, so {printable(str(self._json))} was not written", yellow=True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == 0 and (self._gathered("unanswered") or self._skipped_all):
            session.exitstatus = NoAnswer.exit_code
        if self._json and (results := self._gathered("result")):
            from repros.report import result_file

            batch = Batch(**self._gathered("batch")[0] | {"results": list(map(result_file.parse_result, results))})
            batch.conclude("pytest was interrupted" if session.exitstatus == pytest.ExitCode.INTERRUPTED else "")
            result_file.save(self._json, [batch])
