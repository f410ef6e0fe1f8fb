"""This repository's short spellings of the plugin's options and of `-m repros_case`, and two fixtures for its tests."""

from functools import partial

import pytest

from repros.pytest_plugin import options, runner_of

pytest_plugins = ["repros.pytest_plugin", "pytester"]

SHORT = "device size processes candidates json setup-timeout torch with index pre torch-backend"


def pytest_addoption(parser):
    group = parser.getgroup("repros-short", "short for --repros-*, in this repository")
    for name in SHORT.split():
        options.add(group, name, f"--{name}")


def pytest_configure(config):
    config.addinivalue_line("markers", "case: added to each test that is marked repros_case, for `-m case`")


def pytest_itemcollected(item):
    if item.get_closest_marker("repros_case"):
        item.add_marker("case")


@pytest.fixture(scope="session")
def suite(pytestconfig):
    return runner_of(pytestconfig).suite


@pytest.fixture
def run_or_skip(request):
    return partial(runner_of(request.config).run_or_skip, request.node)
