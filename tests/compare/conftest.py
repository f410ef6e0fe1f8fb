import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.host.commands import in_this_process

JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def compare(cli, monkeypatch, capsys):
    """Runs `repros compare` in a folder that has `job.py`. What comes back has the file's content in `json`."""
    shutil.copy(JOB, cli.folder)
    monkeypatch.chdir(cli.folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*arguments):
        done = in_this_process(["compare", "--json", output := cli.folder / "out.json", *arguments], capsys)
        done.json = json.loads(output.read_text()) if output.exists() else None
        return done

    return run


@pytest.fixture
def versus(compare):
    """Compares `job.py` with the words that both sides get, and those that only the second does."""

    def run(both, second, *options, launcher=(sys.executable,)):
        command = [*launcher, "job.py", *both.split()]
        return compare(*options, "--", *command, "--vs", *command, *second.split())

    return run
