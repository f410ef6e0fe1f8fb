"""This repository's short spellings of the plugin's options, markers and fixtures."""

from functools import partial

import pytest

from repros.pytest_plugin import options, runner_of
from repros.suite import catalog

pytest_plugins = ["repros.pytest_plugin", "pytester"]

SHORT = "device size processes candidates json setup-timeout torch with index pre torch-backend"
MARKERS = {name: meaning for name, meaning in options.MARKERS.items() if not name.startswith("allow")}


def pytest_addoption(parser):
    group = parser.getgroup("repros-short", "short for --repros-*, in this repository")
    for name in SHORT.split():
        options.add(group, name, f"--{name}")
    options.add(group, "findings", "--explain")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("case"):
        cases = marker.args or [each.case.name for each in catalog.built_in()]
        metafunc.definition.add_marker(pytest.mark.repros_case(*cases))


def pytest_itemcollected(item):
    marks = {mark.name: mark.args for mark in item.iter_markers()}
    for short in (name.partition("(")[0] for name in MARKERS):
        for given, other in ((short, f"repros_{short}"), (f"repros_{short}", short)):
            if given in marks and other not in marks:
                item.add_marker(getattr(pytest.mark, other).with_args(*marks[given]))


@pytest.fixture(scope="session")
def suite(pytestconfig):
    return runner_of(pytestconfig).suite


@pytest.fixture
def run_or_skip(request):
    return partial(runner_of(request.config).run_or_skip, request.node)


@pytest.fixture
def trial(repros_trial):
    return repros_trial


@pytest.fixture
def result(repros_result):
    return repros_result


@pytest.fixture
def check_cause(repros_check_cause):
    return repros_check_cause
