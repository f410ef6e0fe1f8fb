"""What torch's own frames say about the write that is going on."""

from __future__ import annotations

import itertools
import sys
from types import FrameType

from repros.watch.sites import callers, is_machinery


def _is_in_closure(step: FrameType, beneath: list[FrameType]) -> bool:
    """Lightning and LBFGS run the whole forward inside the optimizer's step."""
    given = [*step.f_locals["args"][1:], *step.f_locals["kwargs"].values()]
    closures = [each for each in given if callable(each)]
    codes = [getattr(each, "__code__", None) for each in closures]
    own = {each.__module__ for each in type(step.f_locals["args"][0]).__mro__}
    return bool(closures) and any(
        frame.f_code in codes or not (is_machinery(frame) or frame.f_globals.get("__name__") in own)
        for frame in beneath
    )


def writer() -> str:
    """The part of torch that writes on the user's behalf, or "". Only an optimizer may be of the user's own making."""
    beneath: list[FrameType] = []
    is_in_torch = True
    for frame in callers(sys._getframe()):
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        is_in_torch = is_in_torch and is_machinery(frame)
        if module == "torch.optim.optimizer" and function == "wrapper":
            return "" if _is_in_closure(frame, beneath) else "optimizer"
        if is_in_torch:
            if module == "torch.nn.parallel.distributed" and "buffers" in function:
                return "ddp"
            if module.startswith(("torch.distributed.fsdp.", "torch.distributed._composable.fsdp.")):
                return "fsdp"
            if module == "torch.nn.functional" and "inplace" in frame.f_code.co_varnames:
                return "inplace flag"
        beneath.append(frame)
    return ""


def clipping_limit() -> float | None:
    """The `max_norm` of the `clip_grad_norm_` that is running."""
    for frame in itertools.takewhile(is_machinery, callers(sys._getframe())):
        if frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad" and "max_norm" in frame.f_locals:
            return float(frame.f_locals["max_norm"])
    return None


def is_in_a_built_in_node() -> bool:
    """In backward: whether no Python of the job's, such as a hook, has made the call."""
    inside = itertools.takewhile(lambda each: "run_backward" not in each.f_code.co_names, callers(sys._getframe()))
    return all(map(is_machinery, inside))
