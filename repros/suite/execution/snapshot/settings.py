"""The settings that a trial can change in its process, each with its getter and setter.

Many are private torch API. tests/execution/test_kept.py changes each kind, and looks at it from the next trial.
"""

from __future__ import annotations

import gc
import itertools
import os
import pickle
import random
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch

from repros.compat import torch_since

_C: Any = torch._C
_AUTOCAST = ("is_autocast_enabled", "get_autocast_dtype")
_AUTOCAST_BEFORE_2_4 = (
    "is_autocast_enabled",
    "is_autocast_cpu_enabled",
    "get_autocast_gpu_dtype",
    "get_autocast_cpu_dtype",
)
_COMPILER_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")


class Setting(NamedTuple):
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], object] | None = None  # None: a change can only be noticed


def _refill(mapping: MutableMapping[Any, Any], contents: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(contents)


def _contents(name: str, container: Any) -> Setting:
    if isinstance(container, list):
        return Setting(name, container.copy, partial(container.__setitem__, slice(None)))
    return Setting(name, partial(dict, container), partial(_refill, container))


def _attribute(owner: Any, name: str) -> Setting:
    return Setting(f"{owner.__name__}.{name}", partial(getattr, owner, name), partial(setattr, owner, name))


def _stack(name: str, depth: Callable[[], int], pop: Callable[[], object]) -> Setting:
    def pop_down_to(wanted: int) -> None:
        for _ in range(depth() - wanted):
            pop()

    return Setting(name, depth, pop_down_to)


def _mode_stack(kind: str) -> Setting:
    def depth() -> int:
        return int(getattr(_C, f"_len_torch_{kind}_stack")())

    def leave_innermost() -> None:
        getattr(_C, f"_get_{kind}_stack_at")(depth() - 1).__exit__(None, None, None)

    return _stack(f"{kind} modes", depth, leave_innermost)


def _saves_under_hooks() -> bool:
    """Only without hooks does autograd hand back the same object that it saved."""
    leaf = torch.ones(1, requires_grad=True)
    node: Any = leaf.sin().grad_fn
    return node._saved_self is not leaf


def _pop_saved_tensor_hooks(_: bool) -> None:
    while _saves_under_hooks():
        _C._autograd._pop_saved_tensors_default_hooks()


def _autocast_depth() -> int:
    _C.autocast_increment_nesting()
    return int(_C.autocast_decrement_nesting())


def _modes() -> Iterator[Setting]:
    """First, because the other settings are read through them."""
    yield from map(_mode_stack, ("function", "dispatch"))
    yield Setting("inference mode", torch.is_inference_mode_enabled)
    yield Setting("grad mode", torch.is_grad_enabled, torch.set_grad_enabled)
    yield Setting("anomaly mode", torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly)
    yield Setting("default dtype", torch.get_default_dtype, torch.set_default_dtype)
    yield Setting("default device", lambda: torch.empty(()).device)
    yield Setting("saved-tensor hooks", _saves_under_hooks, _pop_saved_tensor_hooks)


def _pair(getter: str) -> tuple[Any, Any]:
    return getattr(_C, getter), getattr(_C, re.sub("^(is|get)", "set", getter))


def _autocast() -> Iterator[Setting]:
    yield _stack("autocast's nesting", _autocast_depth, _C.autocast_decrement_nesting)
    yield Setting("autocast's cache", _C.is_autocast_cache_enabled, _C.set_autocast_cache_enabled)
    if torch_since("2.4"):
        for device, (get, put) in itertools.product(("cpu", "cuda"), map(_pair, _AUTOCAST)):
            yield Setting(f"autocast on {device}", partial(get, device), partial(put, device))
    else:
        yield from (Setting("autocast", *_pair(getter)) for getter in _AUTOCAST_BEFORE_2_4)


def _flag_names() -> Iterator[tuple[str, str]]:
    """The flags in torch.backends and elsewhere are getters and setters on torch._C, and each release adds some."""
    for name in vars(_C):
        if backend := re.fullmatch(r"_get_(\w+)_sdp_enabled", name):
            yield name, f"_set_sdp_use_{backend[1]}"
        elif flag := re.fullmatch(r"_get_(\w+)|_is_(\w+_enabled)", name):
            yield name, f"_set_{flag[1] or flag[2]}"


_FLAGS = [Setting(get, getattr(_C, get), getattr(_C, put)) for get, put in _flag_names() if hasattr(_C, put)]


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0  # it is the processor's own switch, so Python obeys it too


def _flags() -> Iterator[Setting]:
    yield from _FLAGS
    yield Setting("torch's threads", torch.get_num_threads, torch.set_num_threads)
    yield Setting("flushing denormals", _flushes_denormals, torch.set_flush_denormal)
    for module in filter(None, map(sys.modules.get, _COMPILER_CONFIGS)):
        yield Setting(module.__name__, partial(_configuration, module), partial(_configure, module))


def _configuration(config: Any) -> dict[str, Any]:
    return dict(config.get_config_copy() if torch_since("2.2") else config._config)


def _configure(config: Any, values: dict[str, Any]) -> None:
    for name, value in _configuration(config).items():
        if value != values[name]:
            setattr(config, name, values[name])


def _globals() -> Iterator[Setting]:
    """Hooks on every module or optimizer, and switches that live in Python."""
    for module in map(sys.modules.__getitem__, ("torch.nn.modules.module", "torch.optim.optimizer")):
        for name, value in vars(module).items():
            if name.startswith("_global_"):
                yield _contents(name, value) if isinstance(value, dict) else _attribute(module, name)
    for name in vars(torch.__future__):
        if name.endswith("_on_conversion") and name.startswith("_"):
            yield _attribute(torch.__future__, name)


def _seeds(device: torch.device) -> Iterator[Setting]:
    def generator(name: str, owner: Any) -> Setting:
        def put(state: list[int]) -> None:
            owner.set_rng_state(torch.tensor(state, dtype=torch.uint8))

        return Setting(name, lambda: owner.get_rng_state().tolist(), put)

    yield Setting("Python's seed", random.getstate, random.setstate)
    yield generator("torch's seed", torch)
    if numpy := sys.modules.get("numpy.random"):
        get, put = numpy.get_state, numpy.set_state
        yield Setting("NumPy's seed", lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)))
    if device.type == "cuda":
        yield Setting("the current GPU", torch.cuda.current_device, torch.cuda.set_device)
        yield Setting("the current stream", torch.cuda.current_stream, torch.cuda.set_stream)
        yield generator("CUDA's seed", torch.cuda)


def _python_threads() -> int:
    """Without autograd's device threads, which a hook makes known to Python, and tqdm's, which the compiler starts."""
    return sum(type(thread).__name__ not in ("_DummyThread", "TMonitor") for thread in threading.enumerate())


def _process() -> Iterator[Setting]:
    yield _contents("the environment", os.environ)
    yield Setting("sys.path", lambda: list(sys.path), lambda path: setattr(sys, "path", list(path)))
    yield _contents("warning filters", warnings.filters)
    yield Setting("the working folder", os.getcwd, os.chdir)
    yield Setting("garbage collection", gc.isenabled, lambda on: gc.enable() if on else gc.disable())
    yield Setting("tracing", lambda: (sys.gettrace(), sys.getprofile()))
    yield Setting("signal handlers", lambda: [signal.getsignal(number) for number in signal.Signals])
    yield Setting("running threads", _python_threads)


def settings(device: torch.device) -> list[Setting]:
    """In the order to put them back. A getter raises if this release lacks its setting."""
    return [*_modes(), *_autocast(), *_flags(), *_globals(), *_seeds(device), *_process()]
