import json
from textwrap import indent

import pytest

from tests.host.commands import in_this_process
from tests.releases.local_index import LocalIndex


@pytest.fixture
def repros(index, cli, capsys):
    """Runs a command in this process, against the local index."""

    def call(command, *arguments):
        output = cli.folder / "out.json"
        output.unlink(missing_ok=True)
        options = ["--json", output] if command in ("matrix", "bisect") else []
        done = in_this_process([command, *options, *arguments], capsys)
        done.json = json.loads(output.read_text()) if output.exists() else None
        return done

    return call


@pytest.fixture
def another_index():
    """Starts one more index, which nothing is configured to use."""
    started = []

    def start(**options):
        started.append(LocalIndex(**options))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def history(index):
    """Publishes torch 2.0.0, 2.1.0 and so on, whose `train()` does these things. None does not install."""

    def publish(*behaviours):
        for minor, body in enumerate(behaviours):
            source = body and f"class version: git_version = 'commit{minor}'\ndef train():\n{indent(body, ' ')}"
            index.add("torch", f"2.{minor}.0", source, date=f"2024-01-0{minor + 1}")

    return publish


@pytest.fixture
def elsewhere(tmp_path_factory):
    """A folder that is not beside the subject."""
    return tmp_path_factory.mktemp("elsewhere")
