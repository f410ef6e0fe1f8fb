"""Patches for what a training loop is wrapped in: DDP and GradScaler."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from repros import compat
from repros.watch.core import Runtime
from repros.watch.events import DdpForward, Scaled, ScalerStepped, Unscaling, Wrapped
from repros.watch.loop import Loop
from repros.watch.patches import Patch


def reduced_by(ddp: Any) -> list[Tensor]:
    """The parameters that DDP would average if it were built now, in the order in which its errors number them."""
    named = ddp.module.named_parameters(remove_duplicate=False)
    kept = {id(each): each for name, each in named if each.requires_grad and name not in ddp.parameters_to_ignore}
    return list(kept.values())


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def is_joined(ddp: Any) -> bool:
    """Under Join, a rank that has run out of inputs stops stepping."""
    return bool(ddp._join_config.enable)


def has_own_hook(ddp: Any) -> bool:
    """A communication hook may be local SGD's."""
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


def of_ddp(runtime: Runtime) -> Iterator[Patch]:
    kind: Any = DistributedDataParallel
    initialise = kind.__init__

    @functools.wraps(initialise)
    def built(ddp: Any, *args: Any, **kwargs: Any) -> None:
        initialise(ddp, *args, **kwargs)
        runtime.events.emit(Wrapped(ddp))

    def told(half: Any, is_first: bool) -> Any:
        @functools.wraps(half)
        def run(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_first:
                runtime.events.emit(DdpForward(ddp))
            try:
                return half(ddp, *args, **kwargs)
            except RuntimeError as error:
                runtime.events.emit(DdpForward(ddp, error))
                raise

        return compat.never_compile(run)

    # Not `forward` itself, which must stay open to torch.compile.
    yield kind, "__init__", built
    yield kind, "_pre_forward", told(kind._pre_forward, is_first=True)
    yield kind, "_post_forward", told(kind._post_forward, is_first=False)


def of_scaler(runtime: Runtime, loop: Loop) -> Iterator[Patch]:
    kind: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    scale, unscale, step, get_scale = kind.scale, kind._unscale_grads_, kind.step, kind.get_scale
    asked: set[int] = set()

    def emit(event: object) -> None:
        with torch._C.DisableTorchFunction():
            runtime.events.emit(event)

    @functools.wraps(scale)
    def scaling(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            emit(Scaled())
        return scale(scaler, outputs)

    @functools.wraps(get_scale)
    def telling(scaler: Any) -> Any:
        asked.add(id(scaler))
        return get_scale(scaler)

    @functools.wraps(unscale)
    def unscaling(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler._scale is not None:
            emit(Unscaling(optimizer, scaler._scale, id(scaler) in asked))
        return unscale(scaler, optimizer, *args, **kwargs)

    @functools.wraps(step)
    def stepping(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return step(scaler, optimizer, *args, **kwargs)
        loop.scaling.add(threading.get_ident())
        try:
            result = step(scaler, optimizer, *args, **kwargs)
        finally:
            loop.scaling.discard(threading.get_ident())
        overflows = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
        emit(ScalerStepped(optimizer, scaler._scale, list(overflows.values())))
        loop.stepped()
        return result

    yield kind, "scale", compat.never_compile(scaling)
    yield kind, "get_scale", telling
    yield kind, "_unscale_grads_", compat.never_compile(unscaling)
    yield kind, "step", stepping
