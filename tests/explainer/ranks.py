"""Run a program on several real ranks, each under a block of its own. They fork from a server, to start quickly."""

import contextlib
import datetime
import multiprocessing
import os
import socket
import tempfile
import time

import torch
import torch.distributed as dist

import repros
from repros.explainer import Explanation
from repros.watch import exchange

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "tests.explainer.warm"])
own_explanation = None  # in a rank, for its program


def _rank(program, args, rank, size, address, pipe, far, late, timeout, options):
    global own_explanation
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if far:
        exchange._machine = lambda: f"machine-{rank}"
    with contextlib.suppress(RuntimeError), contextlib.ExitStack() as stack:
        explanation = None if late else stack.enter_context(repros.explain(quiet=True, **options))
        patience = datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", address, patience, world_size=size, rank=rank)
        time.sleep(0.3 * rank if late else 0)  # the first to open its block finds nobody there
        args = (late(), *args) if callable(late) else args
        explanation = explanation or stack.enter_context(repros.explain(quiet=True, **options))
        own_explanation = explanation
        _alive = program(rank, *args)
        if not late:
            dist.destroy_process_group()
    pipe.send((explanation.as_json(), explanation.failure))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_ranks(program, *args, size=2, far=False, late=False, tcp=False, timeout=60, **options):
    """Their explanations as one. What a program returns stays alive to the end. `far` ranks are as on other machines.

    A `late` block opens after the group is made. If `late` is a function, it runs first, for an argument.
    """
    whole = Explanation()
    with tempfile.TemporaryDirectory() as folder:
        address = f"tcp://127.0.0.1:{_free_port()}" if tcp else f"file://{folder}/store"
        pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(size)]
        processes = [
            _CONTEXT.Process(target=_rank, args=(program, args, rank, size, address, pipe, far, late, timeout, options))
            for rank, (_, pipe) in enumerate(pipes)
        ]
        try:
            for process in processes:
                process.start()
            for reader, writer in pipes:
                writer.close()
                assert reader.poll(120), "a rank did not answer"
                told, failure = reader.recv()
                for name in ("findings", "warnings"):
                    for record in told[name]:
                        whole.add(record, warning=name == "warnings")
                whole.notes += told["notes"]
                whole.steps, whole.failure = max(whole.steps, told["steps"]), whole.failure or failure
        finally:
            for process in processes:
                process.kill()
    whole.finish(whole.failure)
    return whole
