import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.host.variables import with_python_path

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds


@pytest.fixture
def project(pytester, monkeypatch):
    """Somebody else's repository, on a machine that shows no GPU."""
    monkeypatch.setenv("PYTHONPATH", with_python_path(os.environ, ROOT)["PYTHONPATH"])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the others take seconds to import
    monkeypatch.setenv("PYTEST_PLUGINS", "repros.pytest_plugin.entry,xdist.plugin")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "200")
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(name)
    return pytester


@pytest.fixture
def run(project):
    """pytest in that project. What comes back has each test's outcome, message and report, as JUnit holds them."""

    def run(*arguments):
        junit = project.path / "junit.xml"
        junit.unlink(missing_ok=True)
        done = project.runpytest_subprocess(f"--junitxml={junit}", *arguments, timeout=PATIENCE)
        done.text = "\n".join(done.outlines + done.errlines)
        done.outcomes, done.messages, done.reports = {}, {}, {}
        for test in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
            ending = next((each for each in test if each.tag in ("failure", "error", "skipped")), None)
            name = test.get("name")
            done.outcomes[name] = "passed" if ending is None else ending.tag
            if ending is not None:
                done.messages[name], done.reports[name] = ending.get("message"), ending.text
        return done

    return run
