import json
import subprocess

import pytest

from repros.cli.app import app
from repros.errors import ReprosError


@pytest.fixture
def repros(index, cli, capsys):
    """Runs a command in this process, which is quicker than `cli`. `stdout` has its errors too."""

    def call(command, *arguments):
        capsys.readouterr()
        output = cli.folder / "out.json"
        output.unlink(missing_ok=True)
        words = [command, *["--json", str(output)] * (command in ("matrix", "bisect")), *map(str, arguments)]
        try:
            code = app(words, standalone_mode=False) or 0
        except ReprosError as error:
            code = error.exit_code
            print(error)
        done = subprocess.CompletedProcess(words, code, capsys.readouterr().out)
        done.json = json.loads(output.read_text()) if output.exists() else None
        return done

    return call
