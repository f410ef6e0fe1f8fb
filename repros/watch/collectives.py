"""See each collective, on whatever thread: DDP issues its own from autograd's, and its hooks from gloo's."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from repros.watch import compat, ddp, self_test, sites
from repros.watch.events import Collective, Group, Waited, WorldEnd, WorldStart
from repros.watch.observers import Call, Patcher
from repros.watch.operators import tensors_in
from repros.watch.runtime import Runtime
from repros.watch.shares import shares_of

_C: Any = torch._C
# The first that is part of an operator's name says which collective it is, whatever form its tensors take.
_FAMILIES = {
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "monitored_barrier": "monitored_barrier",
    "barrier": "barrier",
    "scatter": "scatter",
    "gather": "gather",
    "reduce": "reduce",
    "send": "send",
    "recv": "recv",
}
_UNKNOWN_GROUP = "This torch cannot tell which of several process groups a collective is in, so they were not compared."
_worlds = itertools.count(1)


def _issued(process_group: Any) -> int | None:
    try:
        return int(process_group._get_sequence_number_for_group())
    except RuntimeError:  # not every backend counts
        return None


def _group(process_group: Any) -> Group | None:
    registry = dist.distributed_c10d._world
    if process_group not in registry.pg_group_ranks:  # made by hand, and not by torch.distributed
        return None
    ranks = tuple(registry.pg_group_ranks[process_group])
    return Group(registry.pg_names[process_group], ranks, _issued(process_group))


def group_of(model: Any) -> Group | None:
    """Of a DDP model."""
    return _group(model.process_group)


def groups() -> list[Group]:
    """Those that this rank is in."""
    known = [each for each in list(dist.distributed_c10d._world.pg_map) if isinstance(each, dist.ProcessGroup)]
    return [group for each in known if (group := _group(each))]


def _device_key(tensors: Sequence[Tensor]) -> str:
    if not tensors:
        return "CPU"
    key = compat.dispatch_key_of(tensors[0].device)
    return f"Sparse{key}" if tensors[0].is_sparse else key


def _reduction(boxed: Any) -> str | None:
    if boxed is None:
        return None
    return dist.ReduceOp.RedOpType(boxed.op()).name if hasattr(boxed, "op") else "SUM"  # old releases cannot say


def _is_queued(process_group: Any, tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and not tensors[0].is_cpu and dist.get_backend(process_group) != "gloo"


class Collectives:
    """The kernels lie on BackendSelect, which every thread has on, and stay for good."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._library: Any = None
        self._patcher: Patcher | None = None  # while the source is installed
        self._has_patched_ddp = self._sees_waits = False

    def _is_wanted(self) -> bool:
        return bool(self._runtime.handlers[Collective] or self._runtime.handlers[Waited])

    def _register(self) -> None:
        self._library = _C._dispatch_library("IMPL", "c10d", "")
        for name in _C._dispatch_get_all_op_names():
            family = next((family for part, family in _FAMILIES.items() if part in name), None)
            if name.startswith("c10d::") and family:
                overload = _C._get_operation_overload(name, "")
                names = [each.name for each in _C._get_schema(name, "").arguments]
                kernel = functools.partial(self._issue, name, family, names, overload)
                self._library.impl(name, _C.DispatchKey.BackendSelect, kernel)

    @compat.never_compile
    def _issue(self, name: str, family: str, names: list[str], overload: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction():
            tensors = tensors_in(args)
            key = _device_key(tensors)
            if self._is_wanted() and key != "Meta" and (patcher := self._patcher):
                patcher.guard(self._tell)(patcher, name, family, dict(zip(names, args, strict=False)), tensors)
            if _C._dispatch_has_kernel_for_dispatch_key(name, key):
                return overload[1](_C._dispatch_key_parse(key), *args, **kwargs)
            with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.BackendSelect)):
                return overload[0](*args, **kwargs)

    def _tell(self, patcher: Patcher, name: str, family: str, args: dict[str, Any], tensors: list[Tensor]) -> None:
        if not dist.is_initialized():
            return
        process_group: Any
        has_several = len(dist.distributed_c10d._world.pg_map) > 1
        if has_several and not self._sees_waits:  # only then can the order of waiting matter
            self._patch_waits(patcher)
        if hasattr(dist.ProcessGroup, "unbox"):
            process_group = dist.ProcessGroup.unbox(args["process_group"])
        elif not has_several:
            process_group = dist.group.WORLD
        else:
            self._runtime.note(_UNKNOWN_GROUP)
            return
        if group := _group(process_group):
            is_queued = _is_queued(process_group, tensors)
            event = Collective(family, group, tensors, args.get("root_rank"), is_queued)
            event.is_wait_seen = self._sees_waits and sites.is_in_distributed(sys._getframe())
            event.reduction, event.peer = _reduction(args.get("reduce_op")), args.get("dst", args.get("src"))
            event.sent, event.expected = shares_of(name, family, args, len(group.ranks))
            event.tag = 0 if is_queued else args.get("tag", 0)  # NCCL ignores it
            self._runtime.emit(event)

    def install(self, patcher: Patcher) -> None:
        def updating(call: Call) -> None:
            if call.argument(0, "pg") is None:
                self.leave()
            else:
                call.on_return(functools.partial(self._start, patcher, is_new=True))

        if dist.is_available():
            patcher.observe(dist.distributed_c10d, "_update_default_pg", updating)
            patcher.stack.callback(setattr, self, "_patcher", None)
            self._patcher, self._has_patched_ddp, self._sees_waits = patcher, False, False

    def _start(self, patcher: Patcher, is_new: bool) -> None:
        self_test.require("distributed")
        if not self._has_patched_ddp:
            self._has_patched_ddp = True
            ddp.install(self._runtime, patcher)
            patcher.observe(dist.distributed_c10d, "_process_group_name", self._naming_a_group)
        if self._library is None and self._is_wanted():
            self._register()
        # A launcher's store outlives a group, and keeps what was put there. Blocks are not counted, as a rank may have
        # had some of its own.
        world: Any = dist.group.WORLD
        which = next(_worlds) if is_new else f"after {_issued(world)}"
        name = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}.{which}"
        self._runtime.emit(WorldStart(world.rank(), world.size(), name, is_new))

    def _naming_a_group(self, call: Call) -> None:
        """Ranks meet under that name, which is a count of their calls of `new_group`."""
        if call.caller and call.caller.f_code.co_name == "_new_group_with_tag":
            ranks = tuple(call.argument(0, "ranks"))
            call.on_return(lambda: self._runtime.emit(Collective("new_group", Group(call.result, ranks, None))))

    def join(self) -> None:
        """Tell of a default group that is older than the watch."""
        if (patcher := self._patcher) and dist.is_initialized():
            patcher.guard(self._start)(patcher, False)

    def leave(self) -> None:
        """The process is ending, or destroying its default group."""
        self._runtime.emit(WorldEnd(self._runtime.ending.has_failed()))

    def _patch_waits(self, patcher: Patcher) -> None:
        self._sees_waits, tell = True, patcher.guard(lambda: self._runtime.emit(Waited()))
        for name in ("wait", "get_future", "is_completed"):
            patcher.replace(_C._distributed_c10d.Work, name, _then(name, tell))


def _then(name: str, tell: Callable[[], object]) -> Any:
    """That method of `Work`, followed by `tell`."""
    method = getattr(_C._distributed_c10d.Work, name)

    def waiting(work: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(work, *args, **kwargs)
        tell()
        return result

    # From a frame of any other name, pybind11 would take this for a subclass's override, and call it without end.
    waiting.__code__ = waiting.__code__.replace(co_name=name)
    compat.skip_frames_of(waiting.__code__)
    return functools.wraps(method)(waiting)
