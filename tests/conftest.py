import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.releases.local_index import LocalIndex

ROOT = Path(__file__).parent.parent
PATIENCE = 300  # seconds
os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers fill the cores already, and idle torch threads spin


class Process(subprocess.Popen):
    """A command that hangs fails its test, and does not stall the whole run."""

    def communicate(self, input=None, timeout=PATIENCE):
        try:
            return super().communicate(input, timeout)
        finally:
            self.kill()

    def __exit__(self, failed, *rest):
        try:
            if not failed:
                self.wait(PATIENCE)
        finally:
            self.kill()
            super().__exit__(failed, *rest)


class Cli:
    """Runs `python -m repros` from this checkout, in an empty folder."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = {**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "200", "NO_COLOR": "1"}
        self.variables["REPROS_CACHE_DIR"] = str(folder / "cache")

    def start(self, *arguments, before=(), **options):
        command = [sys.executable, *before, "-m", "repros", *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return Process(command, cwd=self.folder, env=self.variables, **pipes | options)

    def __call__(self, *arguments, stdin=b"", **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(stdin)
        return subprocess.CompletedProcess(process.args, process.returncode, out.decode(), err.decode())

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def index(cli, monkeypatch):
    """The only index there is, with an empty cache, for this process and for `cli`."""
    local = LocalIndex()
    settings = {"UV_DEFAULT_INDEX": local.url, "UV_NO_CONFIG": "1", "UV_PYTHON_DOWNLOADS": "never"}
    settings |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    settings |= {"REPROS_CACHE_DIR": cli.variables["REPROS_CACHE_DIR"]}
    for name in [name for name in os.environ if name.startswith(("UV_", "REPROS_"))]:
        monkeypatch.delenv(name)
        cli.variables.pop(name)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    cli.variables |= settings
    monkeypatch.chdir(cli.folder)
    yield local
    local.stop()


@pytest.fixture
def eventually():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.02)
        return value

    return wait


@pytest.fixture
def is_gone():
    import psutil

    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return gone
