"""Run cases for this process's tests, and place xdist's workers on the GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from dataclasses import asdict
from functools import cached_property
from typing import Any

import pytest

from repros.base.errors import ReprosError
from repros.base.text import inert
from repros.pytest_plugin.target import Target, choose_target
from repros.suite.catalog.trial import Trial
from repros.suite.execution.machine import Machine
from repros.suite.results import Batch, Result
from repros.suite.runner import Suite

_RECORD = pytest.StashKey[dict[str, Any]]()


def record_of(item: pytest.Item) -> dict[str, Any]:
    """What the summary needs to know about this test."""
    return item.stash.setdefault(_RECORD, {})


class Runner:
    def __init__(self, config: pytest.Config, places_workers: bool) -> None:
        self._config, self._places_workers = config, places_workers
        self._worker_input: dict[str, Any] = getattr(config, "workerinput", {})
        self._stack = contextlib.ExitStack()
        config.add_cleanup(self._stack.close)

    @cached_property
    def _target(self) -> Target:
        sent = self._worker_input.get("repros")
        return Target(**sent) if sent else choose_target(self._config.option, self._stack)

    @cached_property
    def suite(self) -> Suite:
        target, given = self._target, self._config.option
        suite = Suite(
            target.device,
            timeout=given.repros_setup_timeout,
            processes=given.repros_processes,
            slot=int(self._worker_input.get("workerid", "gw0").removeprefix("gw")),
            python=target.python,
            variables=target.variables,
            machine=Machine(**target.machine) if target.machine else None,
            rerun=target.rerun,
        )
        target.machine = asdict(self._stack.enter_context(suite).machine)
        return suite

    def suite_or_exit(self) -> Suite:
        """For use before the tests, when an error should end the session."""
        try:
            return self.suite
        except ReprosError as error:
            self._stack.close()
            raise pytest.exit.Exception(inert(f"repros: {error}"), error.exit_code) from None

    def run_or_skip(self, item: pytest.Item, trial: Trial, **options: Any) -> Result:
        """A trial that got no answer is skipped too, and the run then exits with 3."""
        __tracebackhide__ = True
        try:
            found, record = self.suite.run(trial, **options), record_of(item)
        except ReprosError as error:
            raise pytest.fail.Exception(inert(str(error)), pytrace=False) from None
        if item.get_closest_marker("repros_case") and ("result" not in record or found.unanswered):
            batch = Batch.on(self.suite.machine, self._target.label)
            record["result"], record["batch"] = asdict(found), asdict(batch) | {"warnings": self._target.warnings}
        if found.leak:
            record["leak"] = next(found.notices)
        if found.unanswered:
            record["unanswered"] = found.detail
        if found.outcome == "skipped":
            pytest.skip(inert(found.detail))
        return found

    def pytest_sessionstart(self) -> None:
        if not self._config.option.collectonly:
            self.suite_or_exit()

    def pytest_report_header(self) -> list[str]:
        if self._config.option.collectonly:
            return []
        machine = self.suite_or_exit().machine
        return [f"repros: {machine}", *(f"repros: warning: {each}" for each in self._target.warnings)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        record_of(item).clear()  # pytest-rerunfailures runs the same item again

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if record := record_of(item):  # on each report, as a rerun may keep its teardown's from being logged
            report.repros_record = dict(record)  # xdist carries this to the controller
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self.suite_or_exit().close()  # the controller runs no case, so it need not keep torch in memory
        node.workerinput["repros"] = asdict(self._target)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        """Cases differ a thousandfold in length, and xdist's default can leave one worker with all the long ones."""
        from xdist.scheduler import WorkStealingScheduling

        return WorkStealingScheduling(config, log) if self._places_workers and config.option.dist == "load" else None
