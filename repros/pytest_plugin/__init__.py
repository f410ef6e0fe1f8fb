"""The pytest plugin's wiring.

Every pytest in an environment loads this, whatever its version. So it does nothing until it is asked, and imports the
parts that do the work only then. PYTEST_DONT_REWRITE: its entry point imports it before pytest could.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import pytest

from repros.base import files
from repros.base.errors import WrongCall
from repros.base.versions import within
from repros.pytest_plugin import options
from repros.pytest_plugin.case_summary import CaseSummary
from repros.suite.choices import check_positive

if TYPE_CHECKING:
    from repros.pytest_plugin.runner import Runner
    from repros.suite.catalog.trial import Trial
    from repros.suite.results import Result

_OLDEST_PYTEST = "8"


def _require_pytest() -> None:
    if not within(pytest.__version__, since=_OLDEST_PYTEST):
        raise pytest.UsageError(f"repros needs pytest {_OLDEST_PYTEST} or later, not {pytest.__version__}. Upgrade it.")


def _places_workers(config: pytest.Config) -> bool:
    return bool(config.option.repros_cases or config.option.repros_placement)


def runner_of(config: pytest.Config) -> Runner:
    """The plugin that runs this process's cases. It is registered on first use."""
    runner: Runner | None = config.pluginmanager.get_plugin("repros-runner")
    if runner is None:
        _require_pytest()
        from repros.pytest_plugin.runner import Runner

        runner = Runner(config, _places_workers(config))
        config.pluginmanager.register(runner, "repros-runner")
    return runner


def pytest_addoption(parser: pytest.Parser) -> None:
    for name in options.OPTIONS:
        options.add(parser.getgroup("repros"), name)


def pytest_configure(config: pytest.Config) -> None:
    given, register = config.option, config.pluginmanager.register
    for name, meaning in options.MARKERS.items():
        config.addinivalue_line("markers", f"repros_{name}: {meaning}")
    for_a_release = given.repros_with or given.repros_index or given.repros_pre or given.repros_torch_backend
    if for_a_release and not given.repros_torch:
        raise pytest.UsageError("--repros-with, -index, -pre and -torch-backend need --repros-torch VERSION.")
    given.repros_explain |= given.repros_strict
    if (given.repros_ignore or given.repros_closely) and not given.repros_explain:
        raise pytest.UsageError("--repros-ignore and --repros-closely need --repros-explain.")
    try:
        check_positive("--repros-setup-timeout", given.repros_setup_timeout)
        files.check_writable(given.repros_json)
    except WrongCall as error:
        raise pytest.UsageError(str(error)) from None
    if not hasattr(config, "workerinput"):
        register(CaseSummary(config, _places_workers(config)))
    if _places_workers(config) or given.repros_torch or given.repros_device != "auto":
        runner_of(config)  # a missing device or release then ends the run before any test
    if given.repros_cases:
        from repros.pytest_plugin.collection import AddsCatalogue

        register(AddsCatalogue())
    if given.repros_explain:
        _require_pytest()
        from repros.pytest_plugin.watch_summary import WatchSummary
        from repros.pytest_plugin.watched_tests import WatchedTests

        register(WatchedTests(config))
        register(WatchSummary())


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """xdist asks before anything is configured, and reads that variable itself."""
    if not _places_workers(config) or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    try:
        return runner_of(config).suite_or_exit().machine.room_for_workers()
    except pytest.exit.Exception as error:  # pytest would show a traceback for one that comes this early
        print(error.msg, file=sys.stderr)
        raise SystemExit(error.returncode) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("repros_case"):
        _require_pytest()
        from repros.pytest_plugin.collection import parametrize

        parametrize(metafunc, marker)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A candidate has never run on its device, so it is left out unless asked for."""
    candidates = [item for item in items if item.get_closest_marker("repros_candidate")]
    if candidates and not config.option.repros_candidates:
        config.hook.pytest_deselected(items=candidates)
        items[:] = [item for item in items if not item.get_closest_marker("repros_candidate")]


@pytest.fixture
def repros_trial() -> Trial:
    """The variant and setup of a test that is marked `repros_case`."""
    pytest.fail('This test has no case. Mark it with @pytest.mark.repros_case("my_case.py").', pytrace=False)


@pytest.fixture
def repros_result(repros_trial: Trial, request: pytest.FixtureRequest) -> Result:
    """The verdict on that trial. The test is skipped where it cannot run."""
    return runner_of(request.config).run_or_skip(request.node, repros_trial)


@pytest.fixture
def repros_check_cause(
    repros_trial: Trial, repros_result: Result, request: pytest.FixtureRequest
) -> Callable[..., None]:
    """A function that runs the trial again under `explain`, which must blame the case's `# FAULT` line."""
    from repros.pytest_plugin.causes import check_cause

    return partial(check_cause, request.node, repros_trial, repros_result)
