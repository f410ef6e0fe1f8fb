"""Say what `--repros-explain` checked, so that a green run claims no more than was watched."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pytest

from repros.base.errors import NoAnswer
from repros.base.text import count, printable
from repros.explainer.findings import in_tests

_LABELS = {
    "earlier": "Found in an attempt that was run again",
    "unreported": "Expected, caught or skipped by the test",
    "allowed": "Allowed",
    "notes": "Note",
}
_ON_PURPOSE = '\nWhere one is meant, mark its test with @pytest.mark.repros_allow("KIND").'


class WatchSummary:
    def __init__(self) -> None:
        self._watched: dict[str, dict[str, Any]] = {}
        self._is_broken = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if watch := getattr(report, "repros_watch", None):
            earlier = self._watched.get(report.nodeid, {})  # of a test that pytest-rerunfailures runs again
            faults = dict.fromkeys([*earlier.get("earlier", ()), *earlier.get("faults", ())])
            self._watched[report.nodeid] = watch | {
                "earlier": [each for each in faults if each not in watch["faults"]],
                "notes": list(dict.fromkeys([*earlier.get("notes", ()), *watch["notes"]])),
            }
            self._is_broken |= watch["is_broken"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")
        if self._is_broken and session.exitstatus == pytest.ExitCode.OK and not is_worker:
            session.exitstatus = NoAnswer.exit_code

    def _verdict(self) -> str:
        watches = self._watched.values()
        trained, faulty = sum(bool(each["steps"]) for each in watches), sum(bool(each["faults"]) for each in watches)
        if self._is_broken and not faulty:
            return "No answer: some checks did not run, as explain itself failed. See the notes."
        if not trained and not faulty:
            return "No watched test ran a backward, so nothing was checked."
        if faulty:
            return f"{count(trained, 'test')} ran a backward, and {faulty} failed with a fault.{_ON_PURPOSE}"
        caveat = " in what was watched" if any(each["notes"] for each in watches) else ""
        has_any = any(each["unreported"] or each["allowed"] or each["earlier"] for each in watches)
        found = "none failed with a fault" if has_any else f"no fault was found{caveat}"
        return f"{count(trained, 'test')} ran a backward, and {found}."

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        terminalreporter.section("repros explain")
        terminalreporter.write_line(self._verdict())
        if unwatched := sum(not each["is_watched"] for each in self._watched.values()):
            terminalreporter.write_line(f"{count(unwatched, 'test')} went unwatched, by repros_allow.")
        for key, label in _LABELS.items():
            tests_by_text = defaultdict(list)
            for name, watch in sorted(self._watched.items()):
                for text in watch[key]:
                    tests_by_text[text].append(name)
            for text, names in tests_by_text.items():
                where = in_tests({"tests": names}).removeprefix(", ")
                terminalreporter.write_line(printable(f"{label}: {text}\n  {where}"))
