"""Everything that must not pass for a reproduction or a fix."""

import os
import signal
import socket
import time
from functools import partial
from pathlib import Path

import psutil
from torch import nn

from repros.harness import (
    FP16,
    PLAIN,
    TWO_RANKS,
    Case,
    Fails,
    NoGradient,
    Notes,
    Overwritten,
    Package,
    Raises,
    WrongValues,
    control,
    failure,
    fix,
)


def train(run, how="", factor=1.0):
    layer = nn.Linear(3, 2)
    model = run.prepare(layer)
    second_rank = list(run.shards) == [1]
    if how == "crash" and second_rank:
        os.kill(os.getpid(), signal.SIGSEGV)
    if how == "slow crash" and second_rank:  # its peer loses the connection well before it is gone
        for connection in psutil.Process().net_connections():
            if connection.status == "ESTABLISHED":
                socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exit":
        os._exit(0)
    if how == "kill the worker":
        worker = psutil.Process(os.getsid(0))  # not the parent: an orphan has another
        assert "repros.suite.worker" in " ".join(worker.cmdline())
        worker.kill()
    if how == "hang" and second_rank:
        Path(os.environ.get("HANGING", os.devnull)).write_text(f"{os.getpid()} {os.getppid()}")
        time.sleep(600)
    if how == "unrelated" or (how == "unrelated on one rank" and second_rank):
        raise RuntimeError("out of memory")
    if how == "wrong type":
        raise ValueError("the reported failure")
    if how == "listen":
        sockets = psutil.Process().net_connections()
        raise RuntimeError(f"the reported failure {sorted({s.laddr.ip for s in sockets if s.status == 'LISTEN'})}")
    if how == "frozen bias":
        layer.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", None))
    for batch in run.batches(4, 3):
        with run.autocast():
            out = model(batch).float().sigmoid()
        if how == "overwrite":
            out += 1
        run.backward(out.sum() * factor)
        run.note(seen="other" if how == "wrong note" else "right")
    if how == "diverge" and second_rank:
        layer.weight.grad *= 1 + 1e-6
    if how == "raise on one rank" and second_rank:
        raise RuntimeError("the reported failure")
    if how != "no step":
        run.step()


REPORTED = Fails(Raises("RuntimeError", "the reported failure"))
ZERO, HUGE = partial(train, factor=0.0), partial(train, factor=1e6)
OVERWRITE = partial(train, how="overwrite")

CASE = Case(
    "misbehaving",
    "",
    report="",
    reference=train,
    variants=[
        failure("reported", "", partial(train, how="listen"), [TWO_RANKS], [REPORTED]),
        failure("gone", "", train, [PLAIN], [REPORTED]),
        failure("back", "", OVERWRITE, [PLAIN], [Fails(Overwritten((4, 2), 1, 0), before="1.0")]),
        failure("unrelated", "", partial(train, how="unrelated"), [PLAIN], [REPORTED]),
        failure("unrelated-on-one-rank", "", partial(train, how="unrelated on one rank"), [TWO_RANKS], [REPORTED]),
        failure("on-one-rank", "", partial(train, how="raise on one rank"), [TWO_RANKS], [REPORTED]),
        failure("wrong-type", "", partial(train, how="wrong type"), [PLAIN], [REPORTED]),
        failure("wrong-shape", "", OVERWRITE, [PLAIN], [Fails(Overwritten((4, 3), 1, 0))]),
        failure("wrong-versions", "", OVERWRITE, [PLAIN], [Fails(Overwritten((4, 2), 2, 1))]),
        failure("wrong-dtype", "", OVERWRITE, [PLAIN], [Fails(Overwritten((4, 2), 1, 0, dtype="float16"))]),
        failure("wrong-node", "", OVERWRITE, [PLAIN], [Fails(Overwritten((4, 2), 1, 0, node="Relu"))]),
        failure(
            "unpredicted", "", partial(train, factor=2.0), [PLAIN], [Fails(WrongValues(partial(train, factor=3.0)))]
        ),
        failure("other-missing", "", partial(train, how="frozen bias"), [PLAIN], [Fails(NoGradient(("weight",)))]),
        failure("other-note", "", partial(train, how="wrong note"), [PLAIN], [Fails(Notes({"seen": "lost"}))]),
        fix("sound", "", train, [TWO_RANKS]),
        fix("wrong-gradient", "", partial(train, factor=1.001), [TWO_RANKS]),
        control("zero-gradient", "", ZERO, [PLAIN], reference=ZERO),
        control("overflow", "", HUGE, [FP16], reference=HUGE),
        fix("no-step", "", partial(train, how="no step"), [PLAIN]),
        fix("diverging", "", partial(train, how="diverge"), [TWO_RANKS]),
        fix("broken-reference", "", train, [PLAIN], reference=partial(train, how="unrelated")),
        fix("crash", "", partial(train, how="crash"), [TWO_RANKS]),
        fix("slow-crash", "", partial(train, how="slow crash"), [TWO_RANKS]),
        fix("exit", "", partial(train, how="exit"), [PLAIN]),
        fix("dead-worker", "", partial(train, how="kill the worker"), [PLAIN]),
        fix("hang", "", partial(train, how="hang"), [TWO_RANKS]),
        control("absent-package", "", train, [PLAIN], needs=[Package("absent-package", since="1.0")]),
    ],
)
