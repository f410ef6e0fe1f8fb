"""On PYTHONPATH, this shows repros GPUs that compute on the CPU, so that the code written for a GPU runs anywhere.

It keeps the rules that matter: a fork cannot use its parent's CUDA, an exclusive GPU takes one process, and NVML
may count too many. torch itself and the libraries still see no GPU. PRETEND_FOLDER gets a log of every call.
"""

import fcntl
import os
import sys
import types
from pathlib import Path

import torch

FOLDER, GPUS = Path(os.environ["PRETEND_FOLDER"]), int(os.environ["STAND_IN_GPUS"])
card = torch.pretend = types.SimpleNamespace(started_in=None, held={}, current=0, allocated=0, error=None)


def log(*words):
    with (FOLDER / "calls").open("a") as calls:
        calls.write(" ".join(["worker" if os.getsid(0) == os.getpid() else "rank", *map(str, words)]) + "\n")


def use(gpu=None):
    if card.started_in not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    card.started_in = os.getpid()
    if gpu is None or gpu in card.held:
        return
    if gpu >= GPUS:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if (FOLDER / "full").exists():
        raise RuntimeError("CUDA error: out of memory")
    lock = (FOLDER / f"gpu{gpu}").open("w")
    try:
        fcntl.flock(lock, (fcntl.LOCK_EX if "STAND_IN_EXCLUSIVE" in os.environ else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable") from None
    card.held[gpu] = lock
    log("context", gpu)


def pretend(owner, name, stand_in, logged=True):
    real = getattr(owner, name, None)

    def either(*args, **kwargs):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if logged:
            log(name, caller.partition(".")[0])
        return (stand_in if caller.startswith("repros.") else real)(*args, **kwargs)

    setattr(owner, name, either)


def set_device(device):
    use(device.index)
    card.current = device.index
    run = sys.modules["repros.harness.run"].Run
    if not hasattr(run, "on_device"):
        run.on_device = run.__init__
        run.__init__ = lambda self, setup, device, shards: self.on_device(setup, torch.device("cpu"), shards)


def ones(*shape, device="cpu", **options):
    if torch.device(device).type == "cuda":
        use(torch.device(device).index)
    return real_ones(*shape, **options)


def synchronize():
    if card.error:
        raise RuntimeError(card.error)


def init_process_group(backend, **options):
    log("group", backend, options["world_size"], options["rank"])
    real_init_process_group("gloo", **options)


real_ones, real_init_process_group, generator = torch.ones, torch.distributed.init_process_group, torch.Generator()
pretend(torch, "ones", ones, logged=False)
pretend(torch.distributed, "init_process_group", init_process_group, logged=False)
pretend(torch._C, "_cuda_init", use)
pretend(torch._C, "_cuda_getDeviceCount", lambda: use() or GPUS)
for name, stand_in in {
    "is_available": lambda: use() or True,
    "init": use,
    "device_count": lambda: GPUS + 6,
    "get_device_name": lambda gpu: "Stand-in",
    "get_device_capability": lambda gpu: (9, 0),
    "mem_get_info": lambda gpu: use(gpu) or (40 << 30, 80 << 30),
    "set_device": set_device,
    "current_device": lambda: card.current,
    "current_stream": lambda: "the default stream",
    "get_rng_state": generator.get_state,
    "set_rng_state": generator.set_state,
    "synchronize": synchronize,
    "memory_reserved": lambda: card.allocated,
    "memory_allocated": lambda: card.allocated,
    "empty_cache": lambda: None,
}.items():
    pretend(torch.cuda, name, stand_in)
