"""Trials that leave something behind, and one that says what it finds. Each ends in the case's own exception."""

import builtins
import gc
import os
import random
import sys
import threading
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from repros.harness import ONE_RANK, PLAIN, TWO_RANKS, Case, Fails, Raises, control, failure, fix

AT_IMPORT = random.getstate()[1][-1], torch.rand(()).item()  # before Run seeds torch


class Doubling:
    def call(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if "sum" in str(function) else result


class FunctionMode(Doubling, TorchFunctionMode):
    __torch_function__ = Doubling.call


class DispatchMode(Doubling, TorchDispatchMode):
    __torch_dispatch__ = Doubling.call


def keep(value):
    builtins.left_behind = value


def entered(context):
    keep(context)
    context.__enter__()


def negate(x):
    return -x


CHANGES = {
    "seeds": lambda: (random.random(), torch.manual_seed(7)),
    "dtype": lambda: torch.set_default_dtype(torch.float64),
    "device": lambda: torch.set_default_device("meta"),
    "no-grad": lambda: torch.set_grad_enabled(False),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "autocast": lambda: entered(torch.autocast("cpu", cache_enabled=False)),
    "saved-hooks": lambda: entered(torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, negate)),
    "module-hook": lambda: nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out * 0),
    "optimizer-hook": lambda: register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()),
    "function-mode": lambda: entered(FunctionMode()),
    "dispatch-mode": lambda: entered(DispatchMode()),
    "deterministic": lambda: torch.use_deterministic_algorithms(True),
    "mkldnn": lambda: setattr(torch.backends.mkldnn, "enabled", False),
    "attention": lambda: torch.backends.cuda.enable_flash_sdp(False),
    "denormals": lambda: torch.set_flush_denormal(True),
    "threads": lambda: torch.set_num_threads(2),
    "future": lambda: torch.__future__.set_overwrite_module_params_on_conversion(True),
    "environment": lambda: os.environ.update(LEFT_BEHIND="1"),
    "path": lambda: sys.path.insert(0, "/left/behind"),
    "folder": lambda: os.chdir("/"),
    "collector": gc.disable,
    "compiled": lambda: torch.compile(negate, backend="eager")(torch.ones(1)),
    "compiler-config": lambda: setattr(torch._dynamo.config, "suppress_errors", True),
    "inference": lambda: entered(torch.inference_mode()),
    "patch": lambda: setattr(torch.Tensor, "sum", torch.Tensor.mean),
    "thread": lambda: threading.Thread(target=time.sleep, args=[600], daemon=True).start(),
    "memory": lambda: keep(torch.ones(150 << 20)),
    "group-destroyed": dist.destroy_process_group,
    "group-added": dist.new_group,
    "gpu-error": lambda: setattr(torch.pretend, "error", "CUDA error: device-side assert triggered"),
    "gpu-memory": lambda: setattr(torch.pretend, "allocated", 1 << 30),
    "unknown-to-us": lambda: setattr(builtins, "poisoned", True),
}


def change(run, name):
    CHANGES[name]()
    raise RuntimeError("done")


def look(run):
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    layer(torch.ones(3, 2)).exp().sum().backward()
    optimizer.step()
    members = torch.ones(1)
    if dist.is_initialized():
        dist.all_reduce(members)
    # Kept ranks tolerate tqdm's monitor, which any earlier compiled setup has started.
    threads = [thread.name for thread in threading.enumerate() if type(thread).__name__ != "TMonitor"]
    state = {
        "at import": AT_IMPORT,
        "weight": (layer.weight.tolist(), layer.weight.dtype),
        "anomaly": torch.is_anomaly_enabled(),
        "autocast": (torch.is_autocast_cache_enabled(), torch.autocast("cpu").fast_dtype),
        "flags": (torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled),
        "attention": torch.backends.cuda.flash_sdp_enabled(),
        "denormals": torch.tensor(1e-39).item(),
        "threads": (torch.get_num_threads(), threads),
        "future": torch.__future__.get_overwrite_module_params_on_conversion(),
        "process": (os.environ.get("LEFT_BEHIND"), sys.path, os.getcwd(), gc.isenabled(), len(warnings.filters)),
        "compiler": (torch._dynamo.config.suppress_errors, len(torch._dynamo.convert_frame.input_codes.seen)),
        "group": members.item(),
    }
    raise RuntimeError(f"done {os.getpid()} {state}")


def train(run):
    assert not hasattr(builtins, "poisoned"), "poisoned"
    model = run.prepare(nn.Linear(2, 1))
    for batch in run.batches(3, 2):
        run.backward(model(batch).square().sum())
    run.step()


def run_out_of_memory(run):
    raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")


DONE = [Fails(Raises(RuntimeError, "done"))]
NAMES = """seeds dtype device no-grad anomaly autocast saved-hooks module-hook optimizer-hook function-mode
dispatch-mode deterministic mkldnn attention denormals threads future environment path folder collector compiled
compiler-config inference patch thread memory group-destroyed group-added gpu-error gpu-memory unknown-to-us"""

CASE = Case(
    "untidy",
    "",
    report="",
    reference=train,
    variants=[
        failure("reported", "Says what it finds.", look, [TWO_RANKS, ONE_RANK, PLAIN], DONE),
        *(failure(name, "", partial(change, name=name), [TWO_RANKS], DONE) for name in NAMES.split()),
        control("sound", "", train, [PLAIN]),
        fix("no-memory", "", run_out_of_memory, [TWO_RANKS]),
        fix("no-memory-for-the-reference", "", train, [PLAIN], reference=run_out_of_memory),
    ],
)
