"""Everything that differs between torch releases."""

from __future__ import annotations

import importlib
import inspect
import re
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel

from repros.base.messages import IN_PLACE
from repros.base.versions import within


def torch_since(version: str) -> bool:
    return within(torch.__version__, since=version)


def no_buffer_sync() -> dict[str, bool]:
    """The DDP argument that stops the broadcast before each forward."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


# The rest serves `repros explain`, from torch 2.1. It is private API, which has no public equivalent.


def version_error(tensor: torch.Tensor, made_by: str | None, expected: int) -> RuntimeError:
    """The error of autograd's version check, which any saved-tensor hook turns off."""
    kind = f"{tensor.device.type.upper()}BFloat16Type" if tensor.dtype == torch.bfloat16 else tensor.type()
    origin = ""
    if made_by is not None:
        made_by = re.sub(r"Backward0$|Backward(?=\d*$)", "", made_by) if torch_since("2.13") else made_by
        origin = f", which is output {tensor.output_nr} of {made_by},"
    if torch.is_anomaly_enabled():
        hint = "the backtrace further above shows the operation that failed to compute its gradient."
    else:
        arguments = "True, check_nan=False" if torch_since("2.11") else "True"
        hint = (
            "enable anomaly detection to find the operation that failed to compute its gradient, "
            f"with torch.autograd.set_detect_anomaly({arguments})."
        )
    shape = "[nested]" if tensor.is_nested else list(tensor.shape)
    return RuntimeError(
        f"{IN_PLACE}: [{kind} {shape}]{origin} is at version {tensor._version}; "
        f"expected version {expected} instead. Hint: {hint}"
    )


def set_version(tensor: torch.Tensor, version: int) -> None:
    setter: Any = torch._C._autograd._unsafe_set_version_counter
    # Not by trial: the TypeError would print the tensor, and that rebuilds a view's grad_fn.
    if "arg0: torch.Tensor," in setter.__doc__:
        setter(tensor, version)
    else:
        setter((tensor,), (version,))


def borrows_memory(storage: Any) -> bool:
    """Whether something outside torch, such as NumPy, may own or see `storage`. Old releases cannot say."""
    return _HAS_RESIZABLE and not storage.resizable()


_HAS_RESIZABLE = hasattr(getattr(torch, "UntypedStorage", None), "resizable")


def innermost_hooks() -> tuple[Any, Any] | None:
    """The saved-tensor hooks in force. Raises LookupError if there are some that this release cannot show."""
    autograd: Any = torch._C._autograd
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        hooks: tuple[Any, Any] | None = autograd._top_saved_tensors_default_hooks(False)
        return hooks
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in force"):
            return None
    except RuntimeError:
        raise LookupError from None


def checkpoint_input_keeper() -> Any:
    """The class that saves a non-reentrant checkpoint's inputs, where no autograd Function does that."""
    frame = torch.utils.checkpoint._CheckpointFrame
    return frame if hasattr(frame, "get_inputs") else None


def dispatch_key_of(device: torch.device) -> str:
    if hasattr(torch._C, "_dispatch_key_for_device"):
        return str(torch._C._dispatch_key_for_device(device.type))
    return "Meta" if device.type == "meta" else device.type.upper()


def _is_never_compiling() -> bool:
    return False


# Dynamo knows these functions, and takes them to be true in the code that it traces.
is_compiling = (
    getattr(getattr(torch, "compiler", None), "is_compiling", None)
    or getattr(torch._utils, "is_compiling", None)
    or _is_never_compiling
)


def run_while_tracing(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


def never_compile(function: Any) -> Any:
    """Keep torch.compile out of `function` and all it calls, at no cost per call where that is possible."""
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function
    # Not torch._disable_dynamo, whose cache is a cycle that would keep a checkpoint's inputs alive.
    disabled = importlib.import_module("torch._dynamo").disable(function)
    if frames is None or not torch_since("2.2") or torch_since("2.3"):
        return disabled

    def call(*args: Any, **kwargs: Any) -> Any:  # in this release, a disabled function raises under torch.jit.trace
        return (function if torch.jit.is_tracing() else disabled)(*args, **kwargs)

    frames.skip_code(call.__code__)
    return call
