"""A signal to `matrix` or `bisect` reaches the command once, and leaves it time to clean up."""

import contextlib
import fcntl
import os
import pty
import signal
import termios
import time
from functools import partial

import psutil
import pytest

pytestmark = pytest.mark.slow

# A Python handler may run once for two signals, but the wakeup descriptor gets a byte for each.
JOB = """\
import os, pathlib, signal, time
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
pathlib.Path("ready").write_text(str(os.getpid()))
first = os.read(reader, 1)
time.sleep({seconds})
os.write(writer, b"\\0")
pathlib.Path("got").write_bytes(first + os.read(reader, 99)[:-1])
"""
COMMANDS = {"bisect": ["bisect"], "matrix": ["matrix", "--torch", "latest"]}


@pytest.fixture(params=COMMANDS)
def start(request, history, cli, eventually):
    """The job runs under a shell, which ends first and passes nothing on."""
    history("pass", "pass")

    def started(seconds=1, **options):
        cli.write("train.py", JOB.format(seconds=seconds))
        ready = cli.write("ready", "")
        process = cli.start(*COMMANDS[request.param], "--", "sh", "-c", "python train.py; :", **options)
        return process, int(eventually(ready.read_text))

    return started


def got(process, cli):
    process.communicate()
    return process.returncode, list((cli.folder / "got").read_bytes())


def to_the_cgroup(pid, number):
    for each in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):  # it has ended meanwhile, as it may in a real cgroup
            each.send_signal(number)
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("send", "number"),
    [*((send, signal.SIGTERM) for send in (os.kill, os.killpg, to_the_cgroup)), (os.killpg, signal.SIGHUP)],
)
def test_a_signal_arrives_once(start, cli, send, number):
    process, _ = start(start_new_session=True)
    send(process.pid, number)
    assert got(process, cli) == (128 + number, [number])


def test_ctrl_c_arrives_once(start, cli):
    terminal, theirs = pty.openpty()
    take_terminal = partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0)
    process, _ = start(stdin=theirs, start_new_session=True, preexec_fn=take_terminal)
    os.write(terminal, b"\x03")
    assert got(process, cli) == (128 + signal.SIGINT, [signal.SIGINT])
    os.close(terminal)
    os.close(theirs)


def test_under_nohup_a_hangup_stops_nothing(start, cli):
    process, _ = start(start_new_session=True, preexec_fn=partial(signal.signal, signal.SIGHUP, signal.SIG_IGN))
    os.killpg(process.pid, signal.SIGHUP)
    time.sleep(0.5)
    process.terminate()
    assert got(process, cli) == (128 + signal.SIGTERM, [signal.SIGTERM])


def test_a_second_signal_kills_a_command_that_goes_on(start, eventually, is_gone):
    process, job = start(seconds=600)
    process.terminate()
    time.sleep(0.5)
    assert not is_gone(job)
    process.terminate()
    process.communicate(timeout=8)
    eventually(lambda: is_gone(job), 10)
