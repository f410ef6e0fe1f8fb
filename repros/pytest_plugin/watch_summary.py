"""Say what `--repros-explain` checked, so that a green run claims no more than was watched."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pytest

from repros.base.errors import NoAnswer
from repros.base.text import count, inert, printable
from repros.explainer.findings import in_tests

_LABELS = {
    "earlier": "Found in an attempt that was run again",
    "unreported": "Expected, caught or skipped by the test",
    "allowed": "Allowed",
    "warnings": "Warning",
    "notes": "Note",
}
_STRICT = "\nTo fail a test that holds a warning, add --repros-strict."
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
                **{key: list(dict.fromkeys([*earlier.get(key, ()), *watch[key]])) for key in ("warnings", "notes")},
            }
            self._is_broken |= watch["is_broken"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")
        if self._is_broken and session.exitstatus == pytest.ExitCode.OK and not is_worker:
            session.exitstatus = NoAnswer.exit_code

    def _verdict(self, is_strict: bool) -> str:
        watches = self._watched.values()
        trained, faulty = sum(bool(each["steps"]) for each in watches), sum(bool(each["faults"]) for each in watches)
        doubted = sum(each["failed_by_warning"] for each in watches)
        if self._is_broken and not faulty:
            return "No answer: some checks did not run, as explain itself failed. See the notes."
        ran = f"{count(trained, 'test')} ran a backward"
        if failed := [f"{n} failed with a {what}" for n, what in ((faulty, "fault"), (doubted, "warning")) if n]:
            return f"{ran}, and {' and '.join(failed)}.{_ON_PURPOSE}"
        if warned := sum(bool(each["warnings"]) for each in watches):
            return f"{ran}, and {warned} got a warning.{'' if is_strict else _STRICT}"
        if not trained:
            return "No watched test ran a backward, so nothing was checked."
        if any(each["notes"] for each in watches):
            return f"{ran}, but not everything could be watched. See the notes."
        has_any = any(each["unreported"] or each["allowed"] or each["earlier"] for each in watches)
        return f"{ran}, and {'none failed with a fault' if has_any else 'no fault was found'}."

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        terminalreporter.section("repros explain")
        terminalreporter.write_line(self._verdict(config.option.repros_strict))
        if unwatched := sum(not each["is_watched"] for each in self._watched.values()):
            terminalreporter.write_line(f"{count(unwatched, 'test')} went unwatched, by repros_allow.")
        for key, label in _LABELS.items():
            tests_by_text = defaultdict(list)
            for name, watch in sorted(self._watched.items()):
                for text in watch[key]:
                    tests_by_text[text].append(name)
            for text, names in tests_by_text.items():
                where = in_tests({"tests": names}).removeprefix(", ")
                terminalreporter.write_line(inert(printable(f"{label}: {text}\n  {where}")))
