"""Where the torch releases that can be watched differ."""

from __future__ import annotations

import re
from types import CodeType
from typing import Any

import torch

from repros.base.messages import IN_PLACE
from repros.base.versions import within

_C: Any = torch._C
_frames = _C._dynamo.eval_frame


def torch_since(version: str) -> bool:
    return within(torch.__version__, since=version)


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
    setter = _C._autograd._unsafe_set_version_counter
    # Not by trial: the TypeError would print the tensor, and that rebuilds a view's grad_fn.
    if "arg0: torch.Tensor," in setter.__doc__:
        setter(tensor, version)
    else:
        setter((tensor,), (version,))


def borrows_memory(storage: Any) -> bool:
    """Whether something outside torch, such as NumPy, may own or see `storage`. Old releases cannot say."""
    return _HAS_RESIZABLE and not storage.resizable()


_HAS_RESIZABLE = hasattr(torch.UntypedStorage, "resizable")


def innermost_hooks() -> tuple[Any, Any] | None:
    """The saved-tensor hooks in force. Raises LookupError if there are some that this release cannot show."""
    if hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):
        hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(False)
        return hooks
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in force"):
            return None
    except RuntimeError:
        raise LookupError from None


def dispatch_key_of(device: torch.device) -> str:
    if hasattr(_C, "_dispatch_key_for_device"):
        return str(_C._dispatch_key_for_device(device.type))
    return "Meta" if device.type == "meta" else device.type.upper()


# Dynamo takes this to be true in the code that it traces. It is false whenever that code really runs.
is_dynamo_tracing = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling


def run_while_tracing(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


def skip_frames_of(code: CodeType) -> None:
    """Keep torch.compile out of `code`. What it calls is compiled or not as it would have been."""
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    else:
        _frames.skip_code(code)


def never_compile(function: Any) -> Any:
    """Keep torch.compile out of `function` and all it calls, at no cost per call where that is possible."""
    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
        return function

    def call(*args: Any, **kwargs: Any) -> Any:  # torch._dynamo.disable is slower, and raises under torch.jit.trace
        if is_dynamo_tracing():
            return function(*args, **kwargs)
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    _frames.skip_code(call.__code__)
    return call
