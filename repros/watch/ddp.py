"""What DistributedDataParallel does, and what may be asked of it."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from repros.watch.events import DdpBuilt, DdpForward
from repros.watch.modules import parameters_in
from repros.watch.observers import Call, Patcher
from repros.watch.runtime import Runtime


def reduced_by(ddp: Any) -> list[Tensor]:
    """The parameters that DDP would average if it were built now, in the order in which its errors number them."""
    named = parameters_in(ddp.module)
    kept = {id(each): each for name, each in named if each.requires_grad and name not in ddp.parameters_to_ignore}
    return list(kept.values())


def is_joined(ddp: Any) -> bool:
    """Under Join, a rank that has run out of inputs stops stepping."""
    return bool(ddp._join_config.enable)


def has_own_hook(ddp: Any) -> bool:
    """A communication hook may be local SGD's."""
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


def install(runtime: Runtime, patcher: Patcher) -> None:
    def tell_of_refusal(call: Call) -> None:
        call.afterwards.append(
            lambda: runtime.emit(DdpForward(call.args[0], call.error)) if isinstance(call.error, RuntimeError) else None
        )

    def starting(call: Call) -> None:
        runtime.emit(DdpForward(call.args[0]))
        tell_of_refusal(call)

    kind = DistributedDataParallel
    patcher.observe(kind, "__init__", lambda call: call.on_return(lambda: runtime.emit(DdpBuilt(call.args[0]))))
    patcher.observe(kind, "_pre_forward", starting)  # not `forward` itself, which must stay open to torch.compile
    patcher.observe(kind, "_post_forward", tell_of_refusal)
