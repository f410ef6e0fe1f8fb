"""The pytest plugin of public_suites.py. It samples a library's tests, seeds each, and logs how it ends."""

from __future__ import annotations

import json
import os
import random
import re
import sys
import zlib
from collections.abc import Iterator

import numpy
import pytest
import torch

SETTINGS = json.loads(os.environ["PUBLIC_SUITE"])
sys.path.append(SETTINGS["packages"])  # last, so that what is installed wins


def is_chosen(test: str) -> bool:
    one_in = next((one_in for pattern, one_in in SETTINGS["sample"].items() if re.search(pattern, test)), 1)
    return one_in > 0 and zlib.crc32(test.encode()) % one_in == 0


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if is_chosen(item.nodeid)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo) -> Iterator[None]:
    """A line at a time, so that a crash loses only the tests that it kept from running."""
    report = yield
    if call.when == "call" or not report.passed:
        raised = f" with {call.excinfo.typename}" if report.failed and call.excinfo else ""
        with open(SETTINGS["outcomes"], "a") as file:
            print(json.dumps([item.nodeid, report.outcome + raised]), file=file)
    return report
