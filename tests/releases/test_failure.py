"""How a real process's end is told, in an environment that has the exit_recorder."""

import os
import shlex
import sys

import pytest

from repros.releases.subjects.command import Command
from tests.releases.opening import opened
from tests.releases.test_false_boundaries import FAIL, HANDLED, SEGFAULT

pytestmark = pytest.mark.slow

REAL = "RuntimeError: the real fault"
PACKAGES = f"import sys; sys.path += {[path for path in sys.path if os.path.isabs(path)]!r}\n"
CHILD = "import subprocess, sys; subprocess.run([sys.executable, '-c', {!r}], check={})\n"
SCRIPTS = {
    "uncaught": (HANDLED + FAIL, REAL),
    "noise at exit": ("import atexit; atexit.register(print, 'ValueError: goodbye')\n" + FAIL, REAL),
    "its handler exits": (f"import sys\ntry: {FAIL}\nexcept Exception: print('Try again'); sys.exit(1)", REAL),
    "handled, then exit 1": (HANDLED + "print('no data'); raise SystemExit(1)", "exited with code 1 after: no data"),
    "handled, then exit 4": (HANDLED + "print('bad loss'); raise SystemExit(4)", "exited with code 4 after: bad loss"),
    "a child's exception": (CHILD.format(FAIL, True), REAL),
    "a second child's": (CHILD.format("import absent", False) + CHILD.format(FAIL, True), REAL),
    "a child's crash": (CHILD.format(HANDLED + SEGFAULT, True), "a child process was killed by SIGSEGV"),
    "a child that may fail": (CHILD.format(FAIL, False) + "sys.exit('no data')", "exited with code 1 after: no data"),
}


@pytest.fixture
def detail(index, cli):
    index.add("torch", "2.0.0")
    with opened("2.0.0") as environment:
        yield lambda *words: Command(words).run_once(environment, cli.folder / "log").detail


def test_a_traceback_counts_only_if_it_ended_the_program(detail):
    assert {name: detail("python", "-c", code) for name, (code, _) in SCRIPTS.items()} == {
        name: wanted for name, (_, wanted) in SCRIPTS.items()
    }
    assert detail("sh", "-c", f"python -c {shlex.quote(HANDLED + FAIL)} || exit 1") == REAL
    tolerated = "python -c 'import absent'; python -c 'raise SystemExit(\"no data\")'; exit $?"
    assert detail("sh", "-c", tolerated) == "exited with code 1 after: no data"
    crash = shlex.quote(f"{HANDLED}print('0 errors in 1.2s')\n{SEGFAULT}")
    assert detail("sh", "-c", f"python -c {crash}; exit $?") == "a child process was killed by SIGSEGV"


def test_a_test_runner_fails_with_its_tests_exception(detail, cli):
    cli.write("test_it.py", f"def test():\n    exec({HANDLED!r})\n    {FAIL}\ndef test_passes(): pass")
    assert detail("python", "-c", f"{PACKAGES}import pytest; sys.exit(pytest.main(['test_it.py']))") == REAL


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_torchs_launchers_fail_as_their_rank_did(detail, cli, launcher):
    launch = {
        "torchrun": "from torch.distributed.run import main; main(['--standalone', 'rank.py'])",
        "spawn": "import torch.multiprocessing as mp\n"
        "mp.start_processes(lambda _: exec(open('rank.py').read()), start_method='fork')",
    }
    script = PACKAGES + "sys.path = [each for each in sys.path if 'repros-store' not in each]\n" + launch[launcher]
    for body, wanted in ((FAIL, REAL), (SEGFAULT, "a child process was killed by SIGSEGV")):
        cli.write("rank.py", HANDLED + body)
        assert detail("python", "-c", script) == wanted
