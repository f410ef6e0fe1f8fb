import json
import shutil
from pathlib import Path

import pytest

from tests.host.commands import in_this_process


@pytest.fixture
def reduce(cli, monkeypatch, capsys):
    """Runs `repros reduce` in a copy of `jobs`. What comes back has the files' contents in `script` and `json`."""
    shutil.copytree(Path(__file__).with_name("jobs"), cli.folder, dirs_exist_ok=True)
    monkeypatch.chdir(cli.folder)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*arguments):
        done = in_this_process(["reduce", "--json", "out.json", *arguments], capsys)
        script, result = cli.folder / "repro.py", cli.folder / "out.json"
        done.script = script.read_text() if script.exists() else None
        done.json = json.loads(result.read_text()) if result.exists() else None
        return done

    return run
