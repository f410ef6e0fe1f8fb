"""However a signal is sent, the job gets it once, and it keeps its terminal."""

import contextlib
import os
import pty
import select
import signal
import sys
import time

import psutil
import pytest

from repros.base.processes.signals import SAME_SIGNAL_SECONDS

pytestmark = pytest.mark.slow

# A Python handler may run once for two signals, but the wakeup descriptor gets a byte for each.
JOB = """\
import os, signal, sys
print("ignored:", [each.name for each in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(each) is signal.SIG_IGN])
reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMAX:
    signal.signal(number, lambda *_: None)
signal.signal(signal.SIGRTMAX, lambda *_: (print("got:", list(os.read(reader, 99))[:-1], flush=True), sys.exit(5)))
print("ready", os.getpid(), flush=True)
for line in sys.stdin:
    print("read", line.strip().upper(), flush=True)
"""


def catches(pid, number):
    with open(f"/proc/{pid}/status") as status:
        return int(next(line for line in status if line.startswith("SigCgt")).split()[1], 16) >> (number - 1) & 1


@pytest.fixture
def counted(cli, eventually):
    """The signals that the job gets when `send` is called with explain's pid."""

    def count(send, script=JOB, **options):
        cli.write("train.py", script)
        with cli.start("explain", "train.py", start_new_session=True, **options) as process:
            count.first_line = process.stdout.readline().decode().strip()
            process.stdout.readline()
            eventually(lambda: catches(process.pid, signal.SIGRTMAX))
            send(process.pid)
            time.sleep(SAME_SIGNAL_SECONDS / 2)
            os.kill(process.pid, signal.SIGRTMAX)  # signals are passed on in order, so this one comes last
            got = process.stdout.readline().decode()
            assert process.wait() == 5
        return [int(each) for each in got.strip("got: []\n").split(",") if each]

    return count


def to_each(processes, number):
    for each in processes:
        each.send_signal(number)
        time.sleep(0.02)


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


SENDERS = {
    "to explain alone": os.kill,
    "to the group": os.killpg,
    "to the cgroup, explain first": lambda pid, number: to_each(family(pid), number),
    "to the cgroup, explain last": lambda pid, number: to_each(family(pid)[::-1], number),
    "as timeout does": lambda pid, number: (os.kill(pid, number), os.killpg(pid, number)),
    "by the script's name": lambda pid, number: to_each([p for p in family(pid) if "train.py" in p.cmdline()], number),
    "by explain's name": lambda pid, number: to_each([p for p in family(pid) if "explain" in p.cmdline()], number),
}


@pytest.mark.parametrize("way", SENDERS)
def test_a_signal_arrives_once(way, counted):
    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTERM]
    assert sorted(counted(lambda pid: [SENDERS[way](pid, number) for number in numbers])) == numbers


def test_a_signal_to_the_group_does_not_hide_a_later_one_to_explain(counted):
    def send(pid):
        os.killpg(pid, signal.SIGTERM)
        time.sleep(4 * SAME_SIGNAL_SECONDS)
        os.kill(pid, signal.SIGTERM)

    assert counted(send) == [signal.SIGTERM] * 2


def test_a_job_that_has_left_the_group_still_gets_its_signal(counted):
    assert counted(lambda pid: os.killpg(pid, signal.SIGTERM), "import os; os.setpgrp()\n" + JOB) == [signal.SIGTERM]


def test_what_was_ignored_at_the_start_is_ignored_by_the_job_until_it_sets_a_handler(counted):
    def as_nohup_in_the_background():
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)

    assert counted(lambda pid: os.kill(pid, signal.SIGHUP), preexec_fn=as_nohup_in_the_background) == [signal.SIGHUP]
    assert counted.first_line == "ignored: ['SIGHUP', 'SIGINT']"


def test_torchrun_ends_each_rank_with_one_signal(cli, eventually):
    cli.write("train.py", JOB.partition("for line")[0] + "while True: signal.pause()")
    cli.variables["PYTHONUNBUFFERED"] = ""  # whole lines, since two ranks share the pipe
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=localhost:0",
    ]
    with cli.start("explain", "train.py", before=launcher) as process:
        lines = (line.split() for line in process.stdout)
        ranks = [psutil.Process(int(next(line[1] for line in lines if b"ready" in line))).ppid() for _ in range(2)]
        eventually(lambda: all(catches(pid, signal.SIGRTMAX) for pid in ranks))
        process.terminate()
        time.sleep(4 * SAME_SIGNAL_SECONDS)
        for pid in ranks:
            os.kill(pid, signal.SIGRTMAX)
        assert process.communicate()[0].decode().count(f"got: [{signal.SIGTERM:d}]") == 2


def test_under_a_shell_the_job_reads_the_terminal_and_obeys_its_keys(cli, eventually):
    cli.write("train.py", JOB)
    terminal, theirs = pty.openpty()

    def type_until(keys, expected):
        os.write(terminal, keys.encode())
        shown = ""
        while expected not in shown or "\n" not in shown.partition(expected)[2]:
            assert select.select([terminal], [], [], 120)[0], shown
            shown += os.read(terminal, 4096).decode()
        return shown.partition(expected)[2].splitlines()[0].strip()

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    shell = psutil.Popen(
        ["setsid", "--ctty", "bash", "--norc", "+o", "history", "-i"], cwd=cli.folder, env=cli.variables, **streams
    )
    try:
        job = psutil.Process(int(type_until(f"{sys.executable} -m repros explain train.py\n", "ready")))
        explain = job.ppid()
        eventually(lambda: catches(explain, signal.SIGRTMAX))
        assert type_until("first\n", "read ") == "FIRST"
        os.write(terminal, b"\x03")  # Ctrl-C
        assert type_until("second\n", "read ") == "SECOND"
        type_until("\x1a", "Stopped")  # Ctrl-Z
        eventually(lambda: job.status() == psutil.STATUS_STOPPED)
        os.write(terminal, b"fg\n")
        eventually(lambda: job.status() != psutil.STATUS_STOPPED)
        assert type_until("third\n", "read ") == "THIRD"
        time.sleep(4 * SAME_SIGNAL_SECONDS)
        os.kill(explain, signal.SIGINT)  # not from the terminal, so the job has not had it
        time.sleep(SAME_SIGNAL_SECONDS)
        os.kill(explain, signal.SIGRTMAX)
        assert type_until("", "got:") == str([int(signal.SIGINT)] * 2)
    finally:
        for each in family(shell.pid):
            with contextlib.suppress(psutil.Error):
                each.kill()
        shell.wait()
        os.close(terminal)
        os.close(theirs)
