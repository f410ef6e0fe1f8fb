"""Ranks that hang or die, and some that only look like it."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from functools import partial

import torch.distributed as dist
from torch import nn

from repros.harness import FSDP, PLAIN, TWO_RANKS, Case, Crashes, Fails, Hangs, failure

SLOW_SECONDS = 1.6  # longer than a hang takes to be recognised
FOREVER = threading.Event().wait


def compute():
    end = time.monotonic() + SLOW_SECONDS
    while time.monotonic() < end:
        pass


def compute_in_a_thread():
    thread = threading.Thread(target=compute)
    thread.start()
    thread.join()


def compute_in_a_child():
    child = multiprocessing.get_context("fork").Process(target=compute)
    child.start()
    child.join()


def doze():
    for _ in range(16):
        time.sleep(SLOW_SECONDS / 16)


def be_stopped():
    if os.fork() == 0:
        time.sleep(SLOW_SECONDS)
        os.kill(os.getppid(), signal.SIGCONT)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGSTOP)


def step(run):
    model = run.prepare(nn.Linear(2, 1))
    for batch in run.batches(3, 2):
        run.backward(model(batch).sum())
    run.step()


def late(run, load=FOREVER):
    if run.shard == 1:
        load()  # rank 1 is here
    dist.barrier()
    step(run)


def leave_early(run, error=False):
    if run.shard == 0:
        dist.barrier()
    elif error:
        raise RuntimeError("the real cause")


def gather_alone(run):
    model = run.prepare(nn.Linear(2, 4))
    if run.shard == 0:
        model.weight.full_tensor().sum().item()


def wait_in_the_reference(run):
    FOREVER()  # the reference is here


def die(run, how="SIGSEGV"):
    if run.shard == max(0, run.setup.ranks - 1):
        if how == "SIGSEGV":
            ctypes.string_at(0)
        print("fatal: giving up", flush=True)
        os._exit(7)
    dist.barrier()


WAITING = [Fails(Hangs({0: "barrier(", 1: "rank 1 is here"}))]
ANYWHERE = [Fails(Hangs({0: "barrier(", 1: "("}))]  # so that only being awake tells rank 1 from one that hangs
SEGFAULT = [Fails(Crashes("SIGSEGV", at="string_at"))]

CASE = Case(
    "endings",
    "",
    report="",
    reference=step,
    variants=[
        failure("reported", "", late, [TWO_RANKS], WAITING),
        failure("elsewhere", "", late, [TWO_RANKS], [Fails(Hangs({0: "barrier(", 1: "backward("}))]),
        failure("finished", "", leave_early, [TWO_RANKS], [Fails(Hangs({0: "barrier(", 1: None}))]),
        failure("raised", "", partial(leave_early, error=True), [TWO_RANKS], [Fails(Hangs({0: "barrier(", 1: None}))]),
        failure("computing", "", partial(late, load=compute), [TWO_RANKS], ANYWHERE),
        failure("threaded", "", partial(late, load=compute_in_a_thread), [TWO_RANKS], ANYWHERE),
        failure("dozing", "", partial(late, load=doze), [TWO_RANKS], ANYWHERE),
        failure("stopped", "", partial(late, load=be_stopped), [TWO_RANKS], ANYWHERE),
        failure("segfault", "", die, [PLAIN, TWO_RANKS], SEGFAULT),
        failure("exit", "", partial(die, how="exit"), [TWO_RANKS], [Fails(Crashes(7, text="giving up"))]),
        failure("other-line", "", die, [PLAIN], [Fails(Crashes(signal.SIGSEGV, at="barrier"))]),
        failure("other-signal", "", die, [PLAIN], [Fails(Crashes("SIGABRT", at="string_at"))]),
        failure("other-words", "", partial(die, how="exit"), [PLAIN], [Fails(Crashes(7, text="out of memory"))]),
        failure("child", "", partial(late, load=compute_in_a_child), [TWO_RANKS], ANYWHERE),
        failure("gathers-alone", "", gather_alone, [FSDP], [Fails(Hangs({0: "full_tensor(", 1: None}))]),
        failure("reference-hangs", "", step, [PLAIN], [Fails(Hangs({0: "reference is here"}))], wait_in_the_reference),
        failure("reference-crashes", "", step, [PLAIN], SEGFAULT, die),
        failure("survives", "", step, [PLAIN], SEGFAULT),
    ],
)
