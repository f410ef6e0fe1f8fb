"""What DistributedDataParallel does, and what may be asked of it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from repros.watch import compat, modules
from repros.watch.events import DdpBuilt, DdpForward, DdpForwardEnd
from repros.watch.observers import Call, Patcher, observed
from repros.watch.runtime import Runtime
from repros.watch.sites import Site
from repros.watch.weak import WeakMap


class Change(NamedTuple):
    """What the job did to a parameter after DDP was built."""

    how: Literal["frozen", "unfrozen", "converted", "added", "replaced"]
    site: Site | None


def replicated_by(ddp: Any) -> dict[str, Tensor]:
    """Its module's parameters, each once, without those that it was told to ignore."""
    named = [(name, each) for name, each in modules.parameters_in(ddp.module) if name not in ddp.parameters_to_ignore]
    first = {id(each): name for name, each in reversed(named)}
    return {name: each for name, each in named if first[id(each)] == name}


class Wrapping:
    """A DDP model as it was built, or first seen, and what has been done to it since. Parameters go by their ids."""

    def __init__(self, ddp: Any) -> None:
        named = replicated_by(ddp)
        self.reduced = [id(each) for each in named.values() if each.requires_grad]  # as DDP's errors number them
        self.hooked_at: Site | None = None  # where it got a communication hook that is not one of torch's
        self.names = {id(each): name for name, each in named.items()}
        self.layers = {id(each) for _, each in modules.tree(ddp.module)}
        self.changes: dict[int, Change] = {}


_wrappings: WeakMap[Any, Wrapping] = WeakMap()


def wrapping_of(ddp: Any) -> Wrapping:
    return _wrappings.get(ddp) or _wrappings.put(ddp, Wrapping(ddp))


def _added_at(ddp: Any, name: str) -> Site | None:
    """The line that put in the outermost new part on the way to this parameter."""
    parent, layers = ddp.module, wrapping_of(ddp).layers
    for part in name.split("."):
        if id(child := modules.held_by(parent, part)) not in layers:
            site: Site | None = modules.remember(parent).added_at.get(part)
            return site
        parent = child
    return None


def changes_to(ddp: Any) -> dict[int, Change]:
    """By the parameters' ids, those that have left the model included."""
    wrapping, now = wrapping_of(ddp), {id(each): (name, each) for name, each in replicated_by(ddp).items()}
    added = {name: _added_at(ddp, name) for key, (name, _) in now.items() if key not in wrapping.names}
    reduced, changes = set(wrapping.reduced), dict[int, Change]()
    for key, (name, parameter) in now.items():
        seen = wrapping.changes.get(key)
        if name in added:
            changes[key] = Change("added", added[name])
        elif parameter.requires_grad != (key in reduced):
            changes[key] = Change("unfrozen" if parameter.requires_grad else "frozen", seen.site if seen else None)
        elif seen and seen.how == "converted":
            changes[key] = seen
    for key in (each for each in wrapping.names if each not in now):
        changes[key] = Change("replaced", added.get(wrapping.names[key]) or next(iter(added.values()), None))
    return changes


def ddp_models_with(parameters: Collection[int]) -> list[Any]:
    """Those that hold any of these. It visits every live object, so it is for a watch that may have missed one."""
    found = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    built = [each for each in found if "reducer" in vars(each)]
    return [each for each in built if any(id(own) in parameters for own in replicated_by(each).values())]


def has_joined(ddp: Any) -> bool:
    """Whether it has been under Join, where a rank that has run out of inputs stops stepping."""
    return bool(ddp._join_config.enable)


def hook_of(ddp: Any) -> str:
    """The name of its communication hook, if it has one."""
    return str(ddp._get_ddp_logging_data().get("comm_hook", ""))


def _watch_parameters(runtime: Runtime, patcher: Patcher) -> None:
    def record(parameter: Tensor, how: Literal["frozen", "unfrozen", "converted"]) -> None:
        for _, wrapping in _wrappings.items():
            seen = wrapping.changes.get(key := id(parameter))
            if key in wrapping.names and not (seen and seen.how == "converted"):
                wrapping.changes[key] = Change(how, runtime.here())

    def changing(call: Call) -> None:
        parameter = call.args[0]
        was_trained, kind = parameter.requires_grad, (parameter.dtype, parameter.device)

        def changed() -> None:
            if parameter.requires_grad != was_trained:
                record(parameter, "frozen" if was_trained else "unfrozen")
            elif was_trained and (parameter.dtype, parameter.device) != kind:  # autograd drops DDP's hook then
                record(parameter, "converted")

        call.on_return(changed)

    def plainly(parameter: nn.Parameter, name: str, value: object) -> None:
        super(nn.Parameter, parameter).__setattr__(name, value)

    watched: Callable[..., None] = observed(plainly, changing, patcher.guard)

    def setting(parameter: nn.Parameter, name: str, value: object) -> None:
        (watched if name in ("requires_grad", "data") else plainly)(parameter, name, value)

    for each in (plainly, setting):
        compat.skip_frames_of(each.__code__)
    patcher.replace(nn.Parameter, "__setattr__", setting)  # patching the attributes would slow every read of them
    patcher.observe(nn.Parameter, "requires_grad_", changing)


def install(runtime: Runtime, patcher: Patcher) -> None:
    is_watching_parameters = False

    def tell(event: DdpBuilt | DdpForward) -> None:
        nonlocal is_watching_parameters
        wrapping_of(event.ddp)
        if not is_watching_parameters:
            is_watching_parameters = True
            _watch_parameters(runtime, patcher)
        runtime.emit(event)

    def tell_of_refusal(call: Call) -> None:
        call.afterwards.append(
            lambda: runtime.emit(DdpForward(call.args[0], call.error)) if isinstance(call.error, RuntimeError) else None
        )

    def starting(call: Call) -> None:
        tell(DdpForward(call.args[0]))
        tell_of_refusal(call)

    def ending(call: Call) -> None:
        runtime.emit(DdpForwardEnd(call.args[0]))
        tell_of_refusal(call)

    def hooking(call: Call) -> None:
        if not str(getattr(call.argument(2, "hook"), "__module__", "")).startswith("torch."):
            wrapping_of(call.args[0]).hooked_at = runtime.here()

    kind = DistributedDataParallel
    patcher.observe(kind, "__init__", lambda call: call.on_return(partial(tell, DdpBuilt(call.args[0]))))
    patcher.observe(kind, "_pre_forward", starting)  # not `forward` itself, which must stay open to torch.compile
    patcher.observe(kind, "_post_forward", ending)
    patcher.observe(kind, "register_comm_hook", hooking)
