"""See each collective, on whatever thread: DDP issues its own from autograd's, and its hooks from gloo's."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from repros import compat
from repros.watch import sites, stores
from repros.watch.core import Runtime
from repros.watch.events import Collective, Group, Waited, WorldEnd, WorldStart
from repros.watch.operators import tensors_in
from repros.watch.patches import Patch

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


def group_of(ddp: Any) -> Group | None:
    return _group(ddp.process_group)


def groups() -> list[Group]:
    """Those that this rank is in."""
    known = [each for each in list(dist.distributed_c10d._world.pg_map) if isinstance(each, dist.ProcessGroup)]
    return [group for each in known if (group := _group(each))]


def _device_key(tensors: Sequence[Tensor]) -> str:
    if not tensors:
        return "CPU"
    key = compat.dispatch_key_of(tensors[0].device)
    return f"Sparse{key}" if tensors[0].is_sparse else key


def _is_queued(process_group: Any, tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and not tensors[0].is_cpu and dist.get_backend(process_group) != "gloo"


class Collectives:
    """The kernels lie on BackendSelect, which every thread has on, and stay for good."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._handlers = runtime, runtime.events.handlers(Collective)
        self._library: Any = None

    def _register(self) -> None:
        self._library = _C._dispatch_library("IMPL", "c10d", "")
        for name in _C._dispatch_get_all_op_names():
            family = next((family for part, family in _FAMILIES.items() if part in name), None)
            if name.startswith("c10d::") and family:
                overload = _C._get_operation_overload(name, "")
                arguments = [each.name for each in _C._get_schema(name, "").arguments]
                root = arguments.index("root_rank") if "root_rank" in arguments else None
                kernel = functools.partial(self._issue, name, family, root, overload)
                self._library.impl(name, _C.DispatchKey.BackendSelect, kernel)

    @compat.never_compile
    def _issue(self, name: str, family: str, root: int | None, overload: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction():
            tensors = tensors_in(args)
            key = _device_key(tensors)
            if self._handlers and key != "Meta":
                self._tell(family, args, None if root is None else args[root])
            if _C._dispatch_has_kernel_for_dispatch_key(name, key):
                return overload[1](_C._dispatch_key_parse(key), *args, **kwargs)
            with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.BackendSelect)):
                return overload[0](*args, **kwargs)

    def _tell(self, family: str, args: Sequence[Any], root: int | None) -> None:
        if not dist.is_initialized():
            return
        process_group: Any
        if hasattr(dist.ProcessGroup, "unbox"):
            process_group = dist.ProcessGroup.unbox(next(each for each in args if type(each) is torch.ScriptObject))
        elif len(dist.distributed_c10d._world.pg_map) == 1:
            process_group = dist.group.WORLD
        else:
            self._runtime.note(_UNKNOWN_GROUP)
            return
        if group := _group(process_group):
            tensors = tensors_in(args[:1])
            is_queued, has_handle = _is_queued(process_group, tensors), sites.is_in_distributed(sys._getframe())
            self._runtime.events.emit(Collective(family, group, tensors, root, is_queued, has_handle))

    def _start(self, is_new: bool) -> None:
        if self._runtime.events.handlers(WorldStart):
            if self._library is None:
                self._register()
            # A launcher's store outlives a group, and keeps what was put there.
            name = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}.{next(_worlds) if is_new else 0}"
            world: Any = dist.group.WORLD
            store = stores.connect() if world.size() > 1 else dist.distributed_c10d._get_default_store
            self._runtime.events.emit(WorldStart(world.rank(), world.size(), store, name, is_new))

    def join(self) -> None:
        """Tell of a default group that is older than the watch."""
        if dist.is_available() and dist.is_initialized():
            self._start(is_new=False)

    def leave(self) -> None:
        """The process is ending, or destroying its default group."""
        self._runtime.events.emit(WorldEnd(self._runtime.exit.has_failed()))

    def patches(self) -> Iterator[Patch]:
        if not dist.is_available():
            return
        update: Any = dist.distributed_c10d._update_default_pg

        def updated(process_group: Any) -> None:
            if process_group is None:
                self.leave()
            update(process_group)
            if process_group is not None:
                self._start(is_new=True)

        yield dist.distributed_c10d, "_update_default_pg", updated
        for name in ("wait", "get_future", "is_completed"):
            yield _C._distributed_c10d.Work, name, self._waiting(name)

    def _waiting(self, name: str) -> Any:
        method = getattr(_C._distributed_c10d.Work, name)

        def waiting(work: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(work, *args, **kwargs)
            self._runtime.events.emit(Waited())
            return result

        # Under any other name, pybind11 would take it for a subclass's override, and call it without end.
        waiting.__code__ = waiting.__code__.replace(co_name=name)
        return compat.never_compile(functools.wraps(method)(waiting))
