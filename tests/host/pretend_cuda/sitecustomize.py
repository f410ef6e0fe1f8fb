"""On PYTHONPATH, this shows repros GPUs that compute on the CPU, so that the code written for a GPU runs anywhere.

It keeps the rules that matter: a fork cannot use its parent's CUDA, an exclusive GPU takes one process, NVML may count
too many, and NCCL needs a whole GPU for each rank, on which that rank's tensors lie. Where releases differ it keeps the
strictest rule. torch itself and the libraries still see no GPU. PRETEND_FOLDER gets a log of every call.

The GPUs are MIG slices if STAND_IN_MIG is set, or CUDA_VISIBLE_DEVICES names one.
"""

import fcntl
import os
import sys
import types
from pathlib import Path

import sync_batch_norm  # noqa: F401
import torch

FOLDER, GPUS = Path(os.environ["PRETEND_FOLDER"]), int(os.environ["STAND_IN_GPUS"])
HAS_MIG_UUID = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
IS_MIG = HAS_MIG_UUID or "STAND_IN_MIG" in os.environ
OURS = ("repros.", "__main__", "__mp_main__", __name__)  # an exported script too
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
        return (stand_in if caller.startswith(OURS) else real)(*args, **kwargs)

    setattr(owner, name, either)


def set_device(device):
    use(device.index)
    card.current = device.index
    if "one_rank" in (script := sys._getframe(2).f_globals):
        script["device"] = torch.device("cpu")
        return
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


def join_nccl(device_id, store, rank, world_size):
    """As in torch 2.15, the group takes no notice of `set_device`."""
    bound = device_id.index if device_id else int(os.environ.get("LOCAL_RANK", rank)) % GPUS
    if IS_MIG:
        raise RuntimeError("NCCL cannot join MIG slices")
    if bound != card.current:
        raise RuntimeError(f"The NCCL group is bound to cuda:{bound}, and the tensors are on cuda:{card.current}")
    if store.add(f"ranks on GPU {bound}", 1) > 1:
        raise RuntimeError("NCCL: Duplicate GPU detected")


def init_process_group(backend, device_id=None, **options):
    log("group", backend, options["world_size"], options["rank"])
    if backend == "nccl":
        join_nccl(device_id, **options)
    real_init_process_group("gloo", **options)


class CountsOnImport:
    """As torch 2.3's compiler does. NVML cannot count by a MIG UUID, so CUDA is asked."""

    @staticmethod
    def find_spec(name, *_):
        if name == "torch._dynamo" and HAS_MIG_UUID:
            torch._C._cuda_getDeviceCount()


sys.meta_path.insert(0, CountsOnImport)


real_ones, real_init_process_group, generator = torch.ones, torch.distributed.init_process_group, torch.Generator()
pretend(torch, "ones", ones, logged=False)
pretend(torch.distributed, "init_process_group", init_process_group, logged=False)
pretend(torch._C, "_cuda_init", use)
pretend(torch._C, "_cuda_getDeviceCount", lambda: use() or GPUS)
for name, stand_in in {
    "is_available": lambda: use() or True,
    "init": use,
    "device_count": lambda: GPUS + 6,
    "get_device_name": lambda gpu: "Stand-in MIG 1g.10gb" if IS_MIG else "Stand-in",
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
