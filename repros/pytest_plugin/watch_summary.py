"""Say what `--repros-explain` checked, so that a green run claims no more than was watched."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pytest

from repros.base.text import printable

_TESTS_NAMED = 3
_LABELS = {
    "earlier": "Found in an attempt that was run again",
    "untold": "Expected, caught or skipped by the test",
    "allowed": "Allowed",
    "notes": "Note",
}
_ON_PURPOSE = '\nWhere one is meant, mark its test with @pytest.mark.repros_allow("KIND").'


def _tests(number: int) -> str:
    return f"{number} test{'' if number == 1 else 's'}"


class WatchSummary:
    def __init__(self) -> None:
        self._watched: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if watch := getattr(report, "repros_watch", None):
            earlier = self._watched.get(report.nodeid, {})  # of a test that pytest-rerunfailures runs again
            faults = dict.fromkeys([*earlier.get("earlier", ()), *earlier.get("faults", ())])
            self._watched[report.nodeid] = watch | {"earlier": [each for each in faults if each not in watch["faults"]]}

    def _verdict(self) -> str:
        watches = self._watched.values()
        trained, faulty = sum(bool(each["steps"]) for each in watches), sum(bool(each["faults"]) for each in watches)
        if not trained and not faulty:
            return "No watched test ran a backward, so nothing was checked."
        if faulty:
            return f"{_tests(trained)} ran a backward, and {faulty} failed with a fault.{_ON_PURPOSE}"
        doubt = " in what was watched" if any(each["notes"] for each in watches) else ""
        has_any = any(each["untold"] or each["allowed"] or each["earlier"] for each in watches)
        found = "none failed with a fault" if has_any else f"no fault was found{doubt}"
        return f"{_tests(trained)} ran a backward, and {found}."

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        terminalreporter.section("repros explain")
        terminalreporter.write_line(self._verdict())
        if unwatched := sum(not each["is_watched"] for each in self._watched.values()):
            terminalreporter.write_line(f"{_tests(unwatched)} went unwatched, by repros_allow.")
        for key, label in _LABELS.items():
            tests_by_text = defaultdict(list)
            for name, watch in sorted(self._watched.items()):
                for text in watch[key]:
                    tests_by_text[text].append(name)
            for text, names in tests_by_text.items():
                more = f" and {len(names) - _TESTS_NAMED} more" if len(names) > _TESTS_NAMED else ""
                terminalreporter.write_line(printable(f"{label}: {text}\n  in {', '.join(names[:_TESTS_NAMED])}{more}"))
