import json

import pytest

from tests.host.commands import in_this_process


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
