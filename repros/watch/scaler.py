"""What GradScaler does."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from repros.watch.events import Scaled, ScalerStepped, Unscaling
from repros.watch.loop import Loop
from repros.watch.observers import Call, Patcher
from repros.watch.runtime import Runtime


def install(runtime: Runtime, loop: Loop, patcher: Patcher) -> None:
    asked: set[int] = set()  # the ids of those whose scale the job has read

    def scaling(call: Call) -> None:
        if call.args[0].is_enabled():
            patch_the_rest()
            runtime.emit(Scaled())

    def unscaling(call: Call) -> None:
        if (scaler := call.args[0])._scale is not None:
            runtime.emit(Unscaling(call.argument(1, "optimizer"), scaler._scale, id(scaler) in asked))

    def stepped(scaler: Any, optimizer: Any) -> None:
        overflows = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
        runtime.emit(ScalerStepped(optimizer, scaler._scale, list(overflows.values())))
        loop.stepped()

    def stepping(call: Call) -> None:
        if call.args[0].is_enabled():
            call.on_return(functools.partial(stepped, call.args[0], call.argument(1, "optimizer")))
            call.afterwards.append(functools.partial(loop.scaling.discard, threading.get_ident()))
            loop.scaling.add(threading.get_ident())

    @functools.cache
    def patch_the_rest() -> None:
        patcher.observe(kind, "_unscale_grads_", unscaling)
        patcher.observe(kind, "step", stepping)

    kind = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    patcher.observe(kind, "scale", scaling)
    patcher.observe(kind, "get_scale", lambda call: asked.add(id(call.args[0])))
