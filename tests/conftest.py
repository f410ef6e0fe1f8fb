import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from repros.suite.runner import Suite
from tests.host.variables import with_python_path
from tests.releases.local_index import LocalIndex

ROOT = Path(__file__).parent.parent
PATIENCE = 300  # seconds
os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers fill the cores already, and idle torch threads spin


def pytest_configure(config):
    # Whoever names a path wants its slow tests too, so the default -m gives way.
    if config.args_source == pytest.Config.ArgsSource.ARGS and config.option.markexpr in config.getini("addopts"):
        config.option.markexpr = "not sweep"

    # A shell's background job ignores SIGINT, and so would every command that a test interrupts. A handler is
    # not inherited in that way, so one that does nothing leaves this process as it was and its children sane.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """This imports torch, whose objects stay: the collector, and `explain` for each finding, need not search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


class Process(subprocess.Popen):
    """A command that hangs fails its test, and does not stall the whole run."""

    def kill(self):
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(self.pid).children(recursive=True) if self.poll() is None else []
            super().kill()
            for each in descendants:
                with contextlib.suppress(psutil.Error):
                    each.kill()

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
    """Runs `python -m repros` from this checkout, in an empty folder, on a machine that shows no GPU."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = with_python_path(os.environ, ROOT) | {
            "COLUMNS": "200",
            "NO_COLOR": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "RANK", "LOCAL_RANK"):
            self.variables.pop(name, None)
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


@pytest.fixture(scope="session")
def cpu_suite(suite):
    """For tests of the harness itself, whose results must not depend on a card or on who else is using it."""
    if suite.machine.device == "cpu":
        yield suite
        return
    with Suite("cpu") as own:
        yield own


@pytest.fixture
def repros_run(cpu_suite, cli, monkeypatch, capsys):
    """`repros run` in this process. Its worker is a fork of the session's, which saves importing torch again."""
    from tests.host.commands import in_this_process  # it needs typer, and tests/explainer must run without that

    def forked(device, *, timeout, processes):
        suite = cpu_suite.fork(slot=0)
        suite.timeout, suite.processes = timeout, processes
        return suite

    monkeypatch.setattr("repros.suite.runner.Suite", forked)
    monkeypatch.chdir(cli.folder)
    return lambda *arguments: in_this_process(["run", *arguments], capsys)


@pytest.fixture
def index(cli, monkeypatch):
    """The only index there is, with an empty cache, for this process and for `cli`."""
    local = LocalIndex()
    settings = {"UV_DEFAULT_INDEX": local.url, "UV_NO_CONFIG": "1", "UV_PYTHON_DOWNLOADS": "never"}
    settings |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    # uv would start each of pyenv's shims, only for it to refuse. Those Pythons are found without them.
    settings |= {"PATH": os.pathsep.join(each for each in os.get_exec_path() if Path(each).name != "shims")}
    settings |= {"REPROS_CACHE_DIR": cli.variables["REPROS_CACHE_DIR"]}
    for name in [name for name in os.environ if name.startswith(("UV_", "REPROS_", "PIP_EXTRA_INDEX_URL"))]:
        monkeypatch.delenv(name)
        cli.variables.pop(name)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    cli.variables |= settings
    monkeypatch.chdir(cli.folder)
    yield local
    local.stop()


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler, for the stand-in driver")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", library, ROOT / "tests/host/stand_in_driver.c"], check=True)
    return str(library)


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
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return gone
