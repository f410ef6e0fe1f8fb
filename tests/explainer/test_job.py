"""A job of several processes, which may hang, be killed, or find its disk full."""

import json
import os
import resource
import signal
import subprocess
import sys
from functools import partial

import pytest

import repros
from tests.explainer.marks import assert_marked

pytestmark = pytest.mark.slow

FAULTY = """\
import os, sys, time, torch
y = torch.ones(2, requires_grad=True).exp()  # SAVED
y.data.add_(1)  # WRITE
y.sum().backward()
"""
SOUND = FAULTY.replace(".data.add_", ".add")
THEN_HANGS = "print(os.getpid(), flush=True)\ntime.sleep(600)\n"
LAUNCHES = {
    "subprocess": "subprocess.run([sys.executable, 'child.py'])",
    "a shell": "os.system(f'{sys.executable} child.py')",
    "another PYTHONPATH": "subprocess.run([sys.executable, 'child.py'], env={**os.environ, 'PYTHONPATH': others})",
    "a new environment": "subprocess.run([sys.executable, 'child.py'], env={'PYTHONPATH': others})",
    "exec": "os.execv(sys.executable, [sys.executable, 'child.py'])",
}
LAUNCHER = "import os, subprocess, sys\nothers = os.pathsep.join(sys.path)\n"


def stored(cli):
    return json.loads((cli.folder / "out.json").read_text())


@pytest.mark.parametrize("way", LAUNCHES)
def test_a_child_is_watched_however_it_is_started(way, cli, explain_script):
    cli.write("child.py", FAULTY)
    done = explain_script(LAUNCHER + LAUNCHES[way])
    assert_marked(done.json["findings"], silent=True)
    assert (done.returncode, done.json["complete"], done.json["steps"]) == (1, True, 1)


def test_a_child_that_escapes_earns_no_all_clear(cli, explain_script):
    cli.write("child.py", FAULTY + "os._exit(0)")
    done = explain_script(LAUNCHER + "os.system(f'env -u REPROS_EXPLAIN {sys.executable} child.py')")
    assert (done.returncode, done.json["complete"], done.json["findings"]) == (0, False, [])
    assert "child.py` loaded torch and was not watched" in done.json["notes"][0]


def test_jobs_in_turn_add_up_and_one_that_raised_is_no_all_clear(cli, explain_script):
    cli.write("both.sh", f"{sys.executable} train.py\n{sys.executable} train.py fail | cat\n")
    done = explain_script(SOUND + "assert not sys.argv[1:]", "both.sh")
    assert (done.returncode, done.json["steps"]) == (0, 2)
    assert "ran a Python that raised AssertionError" in done.stderr and "no fault found" not in done.stderr


def test_a_job_that_is_left_in_the_background_gets_a_note(explain_script):
    done = explain_script("import time; time.sleep(2)", "--", "sh", "-c", f"{sys.executable} train.py &")
    assert "still ran in the background" in done.json["notes"][0]


def test_a_hung_job_under_a_shell_is_ended_by_a_signal_to_explain(cli, is_gone):
    cli.write("train.py", FAULTY + THEN_HANGS)
    with cli.start("explain", "--json", "out.json", "--", "sh", "-c", f"{sys.executable} train.py; :") as process:
        script = int(process.stdout.readline())
        process.terminate()
        _, printed = process.communicate()
    assert is_gone(script) and b"the script was killed by SIGTERM" in printed
    assert (process.returncode, len(stored(cli)["findings"]), stored(cli)["complete"]) == (1, 1, False)


def test_other_programs_run_as_they_would(cli, explain_script):
    cli.write("own/sitecustomize.py", "MARK = 'theirs'")
    cli.write(
        "child.py",
        "import sys, sitecustomize\n"
        "print(sitecustomize.MARK, [each for each in [*sys.modules, *sys.path] if 'explainer' in each])",
    )
    script = LAUNCHER + LAUNCHES["subprocess"] + "\nsubprocess.run(['env'], env={'ONLY': 'this'})"
    done = explain_script(script, PYTHONPATH=os.pathsep.join([str(cli.folder / "own"), cli.variables["PYTHONPATH"]]))
    assert done.stdout == "theirs []\nONLY=this\n"
    assert "ran no backward, so nothing was checked" in done.stderr


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_pytest_is_watched_and_ends_cleanly(workers, explain_script):
    tests = (
        "import pytest, torch\n"
        f"def test_fault():\n    {FAULTY.replace(chr(10), chr(10) + '    ')}\n"
        "def test_transform():\n    torch.func.grad(torch.sum)(torch.ones(2))\n"
        "def test_gradcheck():\n    torch.autograd.gradgradcheck(torch.sin, torch.ones(2).double().requires_grad_())\n"
        "def test_module():\n    torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()\n"
    )
    if workers:
        pytest.importorskip("xdist", reason="it needs pytest-xdist")
    done = explain_script(tests, "-m", "pytest", "-p", "no:cacheprovider", "train.py", *workers, PYTEST_ADDOPTS="")
    assert "4 passed" in done.stdout
    assert_marked(done.json["findings"], silent=True)
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr


def test_a_job_that_hangs_and_is_killed_with_its_group_has_told_what_it_knew(cli):
    cli.write("train.py", FAULTY + THEN_HANGS)
    with cli.start("explain", "--json", "out.json", "train.py", start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGKILL)
        _, printed = process.communicate()
    assert b"in step 0, on rank 0" in printed and b"y.data.add_(1)" in printed
    assert_marked(stored(cli)["findings"], silent=True)
    assert stored(cli)["complete"] is False


def test_killing_explain_ends_its_script_and_the_scripts_children(cli, eventually, is_gone):
    cli.write("child.py", "import os, time\n" + THEN_HANGS)
    detached = "subprocess.run([sys.executable, 'child.py'], start_new_session=True)"
    cli.write("train.py", LAUNCHER + "print(os.getpid(), flush=True)\n" + detached)
    with cli.start("explain", "train.py") as process:
        pids = [int(process.stdout.readline()) for _ in range(2)]
        os.kill(process.pid, signal.SIGKILL)
        eventually(lambda: all(map(is_gone, pids)))


def test_the_file_counts_a_sound_jobs_steps_and_a_kill_is_no_all_clear(cli, eventually):
    cli.write("train.py", SOUND + THEN_HANGS)
    with cli.start("explain", "--json", "out.json", "train.py") as process:
        script = int(process.stdout.readline())
        eventually(lambda: stored(cli)["steps"] == 1)
        os.kill(script, signal.SIGKILL)
        _, printed = process.communicate()
    assert b"the script was killed by SIGKILL, and this does not explain it. Nothing found in what" in printed
    assert (process.returncode, stored(cli)["complete"]) == (-signal.SIGKILL, False)


def test_a_job_that_can_write_no_file_runs_on_and_keeps_its_finding(explain_script):
    full = "import resource, torch\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    done = explain_script(full + FAULTY + "print('ran on')")
    assert done.stdout == "ran on\n"
    assert_marked(done.json["findings"], silent=True)


def test_a_file_that_can_no_longer_be_written_loses_no_finding(cli):
    cli.write("out/kept", "")
    cli.write("train.py", "import shutil; shutil.rmtree('out')\n" + FAULTY + "print('ran on')")
    done = cli("explain", "--json", "out/findings.json", "train.py")
    assert (done.returncode, done.stdout) == (1, "ran on\n")
    assert "y.data.add_(1)" in done.stderr and "Cannot write" in done.stderr


def test_a_kind_that_is_ignored_is_not_said_to_be_checked(explain_script):
    done = explain_script(FAULTY, "--ignore", "overwritten", "--strict", "train.py")
    assert (done.returncode, done.json["findings"]) == (0, [])
    assert "overwritten" not in done.json["checked"] and "overwritten" not in done.stderr


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict"], 1)])
def test_a_warning_sets_the_exit_code_only_when_strict(flags, code, explain_script):
    # It sends a warning as a detector's process would.
    warns = (
        "import os\nfrom repros.watch.job.link import Link\n"
        "warning = dict(kind='odd', silent=True, rank=0, advice='Look.', places=[])\n"
        "Link(os.environ['REPROS_EXPLAIN'].split()[0]).send({'warnings': [warning]})"
    )
    done = explain_script(warns, *flags, "train.py")
    assert (done.returncode, len(done.json["warnings"]), done.json["findings"]) == (code, 1, [])
    assert "warning: odd" in done.stderr


def test_the_pth_file_reaches_a_python_whose_path_was_replaced(cli, explain_script):
    """An editable install has the file too, but this test may be running from a bare checkout."""
    root = os.path.dirname(os.path.dirname(repros.__file__))
    with open(os.path.join(root, "repros/watch/job/repros-explain.pth")) as file:
        packages = f"user/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
        cli.write(f"{packages}/repros-explain.pth", file.read())
    cli.write(f"{packages}/paths.pth", "\n".join([root, *filter(None, sys.path)]))
    cli.write("child.py", FAULTY)
    python = os.path.realpath(sys._base_executable)  # a virtual environment has no user's folder
    done = explain_script(
        f"import os; os.system('PYTHONPATH= PYTHONNOUSERSITE= PYTHONUSERBASE=user {python} child.py')"
    )
    assert_marked(done.json["findings"], silent=True)


@pytest.mark.parametrize("flags", [[], ["--strict"]], ids=["plain", "strict"])
def test_a_job_that_cannot_be_started_gives_exit_code_3(flags, cli):
    cli.write("train.py", "print('ran')")
    done = cli("explain", *flags, "train.py", preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NOFILE, (7, 7)))
    assert (done.returncode, done.stdout) == (3, "")
    assert "explain could not start the job" in done.stderr


def sabotage(module, name):
    """Source that makes one of our functions raise. It must run before torch is imported."""
    return f"import {module} as ours\ndef fail(*_): raise KeyError('renamed')\nours.{name} = fail\n"


FAILURES = {
    "the package does not import": "import sys; sys.modules['repros.watch.job.process'] = None\n",
    "the task does not start": sabotage("repros.explainer.job.inside", "watch"),
    "a patch cannot be made": sabotage("repros.watch.job.process", "_patch_exit"),
    "the end of the watch raises": "import repros.explainer.job.inside as ours\n"
    "ours.watch = lambda process: process.watching.callback({}.pop, 'renamed')\n",
}


@pytest.mark.parametrize("way", FAILURES)
def test_an_error_of_ours_spares_the_job_and_gives_exit_code_3(way, explain_script):
    done = explain_script(FAILURES[way] + SOUND + "print('ran on')", "--strict", "train.py")
    assert (done.returncode, done.stdout) == (3, "ran on\n")
    assert (done.json["broken"], done.json["complete"]) == (True, False)
    assert "repros explain: no answer." in done.stderr and "Traceback" not in done.stderr
    (note,) = done.json["notes"]
    assert "KeyError: 'renamed'" in note or "ModuleNotFoundError" in note


@pytest.mark.parametrize(
    ("rest", "code"), [(SOUND, 3), (FAULTY, 1), ("sys.exit(7)", 7)], ids=["sound", "fault", "exit"]
)
def test_a_child_that_cannot_be_watched_counts_less_than_a_finding_or_a_failure(rest, code, cli, explain_script):
    cli.write("old/torch.py", "__version__ = '2.0.1'")
    child = "subprocess.run([sys.executable, '-c', 'import torch'], cwd='old', check=True)\n"
    done = explain_script(LAUNCHER + child + rest)
    assert (done.returncode, done.json["broken"]) == (code, True)
    assert "this Python has 2.0.1" in done.stderr and "no fault found" not in done.stderr


def test_a_part_that_breaks_later_reaches_the_command(explain_script):
    keep = (
        "import repros.explainer.job.inside as ours\n"
        "class Kept(ours.Explanation):\n"
        "    def __init__(self, *args): global kept; kept = self; super().__init__(*args)\n"
        "ours.Explanation = Kept\n"
    )
    done = explain_script(keep + SOUND + "kept.broke('A detector is off.')")
    assert (done.returncode, done.json["steps"], done.json["notes"]) == (3, 1, ["A detector is off."])
    assert "Checked:" not in done.stderr


def test_the_patches_pass_for_the_originals(cli, explain_script):
    script = """\
import inspect, os, pickle, subprocess, sys, torch
for each in os._exit, subprocess.Popen._execute_child:
    print(each.__name__, inspect.signature(each), each.__doc__, pickle.loads(pickle.dumps(each)) is each)
print(subprocess.run(iter([sys.executable, '-c', 'exit(4)'])).returncode)
for arguments, variables in ([], None), ([None], None), (5, None), ([sys.executable], {'A': 1}), ([sys.executable], 5):
    try:
        subprocess.run(arguments, env=variables)
    except Exception as error:
        print(repr(error))
"""
    done = explain_script(script)
    plain = subprocess.run([sys.executable, "-c", script.replace(", torch", "")], capture_output=True, text=True)
    assert done.stdout == plain.stdout
    assert plain.stdout.count("Error(") == 5


def test_a_job_that_closes_every_descriptor_keeps_its_own_sockets_to_itself(explain_script):
    script = (
        "import os, socket, torch\nos.closerange(3, 100)\npairs = [socket.socketpair() for _ in range(20)]\n"
        + FAULTY
        + "import select; print(select.select([end for pair in pairs for end in pair], [], [], 0)[0])"
    )
    done = explain_script(script)
    assert done.stdout == "[]\n"
    assert_marked(done.json["findings"], silent=True)
