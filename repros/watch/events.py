"""What detectors can subscribe to.

A handler runs in the job's own thread, with `__torch_function__` off wherever it is given tensors. It must keep no
tensor that has history, and do its own tensor operations under `memory.unobserved`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from repros.watch.operators import Operator, tensors_in
from repros.watch.sites import Site

Attached = dict[object, Any]  # each detector's own record, under the detector: it lives as long as its holder


@dataclass(slots=True, eq=False)
class Checkpoint:
    """One call of `torch.utils.checkpoint`, from its forward to its last recomputation."""

    site: Site | None
    reentrant: bool
    is_cut_off: bool = False  # it is reentrant and no argument requires a gradient, so backward will not enter it
    attached: Attached = field(default_factory=dict)


class Saved:
    """One saved tensor, for as long as autograd keeps it."""

    __slots__ = (
        *("__weakref__", "attached", "backwards", "hooks", "kept"),
        *("node_number", "recomputed", "site", "token", "version"),
    )

    def __init__(self, site: Site | None, node_number: int, hooks: Literal["user", "checkpoint"] | None) -> None:
        self.site, self.node_number, self.hooks = site, node_number, hooks
        self.kept: Tensor | None = None  # what autograd would hold, and check the version of. Under hooks there is none
        self.version = 0
        self.attached: Attached = {}
        self.recomputed: Saved | None = None  # what a non-reentrant checkpoint has made in its place, until it is read
        self.token: object = None  # the runtime's
        self.backwards: Sequence[BackwardStart] = ()  # those that are running, innermost last

    def __del__(self) -> None:
        for backward in self.backwards[-1:]:  # another thread may end it meanwhile
            backward.freed[self.node_number] = self.site


@dataclass(slots=True)
class Write:
    """`targets` are about to be written. Whatever is added to `afterwards` is called once they have been."""

    operator: Operator
    targets: list[Tensor]
    first_node: int  # the number of the first autograd node that this call can make
    afterwards: list[Callable[[], None]]
    call: tuple[Sequence[Any], dict[str, Any]] | None = None


@dataclass(slots=True)
class Save:
    saved: Saved
    tensor: Tensor
    during: Write | None  # the write whose own node saves it
    checkpoints: Sequence[Checkpoint]  # those that are running, outermost first
    is_recomputed: bool = False  # by a non-reentrant checkpoint, which then holds it until it is read


@dataclass(slots=True)
class Packed:
    """The user's pack hook, or a checkpoint's, has returned, for a save that may be `Handed` later."""

    saved: Saved
    tensor: Tensor


@dataclass(slots=True)
class Read:
    """Under no hooks, only of a save that is stale or has something attached, unless `thread.hears_every_read`."""

    saved: Saved
    tensor: Tensor
    stale: bool  # its version has moved, so autograd's error comes next
    nested: bool  # on behalf of another read's unpack hook


@dataclass(slots=True)
class Handed:
    """What the user's or a checkpoint's hook has unpacked goes to Python: in `ctx.saved_tensors`, or as an input."""

    saved: Saved
    tensor: Tensor


@dataclass(slots=True)
class Exposure:
    """The tensor's address has left torch, so from now on a write may come with no operator."""

    tensor: Tensor


@dataclass(slots=True)
class Release:
    """A storage's memory is about to be given up, while its tensors live on."""

    key: int


@dataclass(slots=True)
class Gather:
    """FSDP2 has filled `whole` from every rank's shard, of which this rank's is `shard`."""

    whole: Tensor
    shard: Tensor


@dataclass(slots=True)
class Operation:
    """An operator other than a view has run. This costs too much to be had always: see `CheckpointStart`.

    If it raised, its `outputs` are only what it writes to. A non-reentrant checkpoint stops its last operator so.
    """

    operator: Operator
    read: list[Tensor]
    outputs: list[Tensor]
    targets: list[Tensor]  # the outputs that it wrote to
    call: tuple[Sequence[Any], dict[str, Any]]

    def scratch(self, outputs: list[Tensor]) -> list[Tensor]:
        """Those of its `outputs` that it may have left unfilled, in whole or in part.

        Beside its result an operator returns what its backward needs, and fills only as much as that will read:
        attention's seeds, an RNN's workspace, CTC's table. Of these, only a mask or indices, one for each element, are
        always whole.
        """
        if self.operator.only_allocates:
            return outputs
        new = outputs[len(self.targets) :]
        return [
            each
            for each in new[1:]
            if not each.requires_grad
            and (each.is_nested or each.is_floating_point() or new[0].is_nested or each.shape != new[0].shape)
        ]

    def again(self, swaps: dict[int, Tensor]) -> list[Tensor]:
        """Its outputs when run with some arguments, given by their ids, swapped."""
        args, kwargs = tree_map(lambda each: swaps.get(id(each), each), self.call)
        return tensors_in([self.operator.call(args, kwargs)])


@dataclass(slots=True)
class CheckpointStart:
    """Handlers that are added to `watchers` get each operation until the end of this run."""

    checkpoint: Checkpoint
    recomputing: bool
    function: object  # this and the arguments are known only for a reentrant one
    arguments: Sequence[object]
    watchers: list[Callable[[Operation], None]] = field(default_factory=list)


@dataclass(slots=True)
class CheckpointEnd:
    checkpoint: Checkpoint
    recomputing: bool
    outputs: object = None  # known only for a reentrant one
    has_raised: bool = False


@dataclass(slots=True, eq=False)
class BackwardStart:
    roots: Sequence[Any]
    inside: Any  # the node that runs this backward, unless it is the outermost
    keeps_graph: bool
    site: Site | None
    accumulates: bool  # it is backward(), and not grad()
    next_node: int  # the nodes that this thread has made so far have lower numbers
    freed: dict[int, Site | None] = field(default_factory=dict)  # so far: each node's number, and the line that saved
    attached: Attached = field(default_factory=dict)


@dataclass(slots=True)
class BackwardEnd:
    start: BackwardStart
    error: BaseException | None
    gradients: Sequence[Tensor | None] = ()  # what grad() returns


@dataclass(slots=True)
class WorldStart:
    """There is a default process group. Do not keep what `store` gives: it holds a port or a file."""

    rank: int
    size: int
    store: Callable[[], Any]
    name: str  # the same on each rank
    is_new: bool  # so every collective will be seen


@dataclass(slots=True)
class WorldEnd:
    """This rank will issue no more collectives."""

    failed: bool


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]
    issued: int | None  # by torch's own count


@dataclass(slots=True)
class Collective:
    """A collective, or a send or receive, is about to be issued."""

    name: str  # as in torch.distributed: all_reduce
    group: Group
    tensors: list[Tensor]  # of its first argument
    root: int | None  # within the group
    is_queued: bool  # on a device, as NCCL's are: the call, and a wait for it, return before it has run
    has_handle: bool  # Python gets its `Work`. If not, C++ waits for it, unseen


@dataclass(slots=True)
class Waited:
    """Python has waited for a collective, or taken another way to learn of its end."""


@dataclass(slots=True)
class Wrapped:
    """DDP has been put round a module."""

    ddp: Any


@dataclass(slots=True)
class DdpForward:
    """It is about to run, or DDP has refused with `error`."""

    ddp: Any
    error: RuntimeError | None = None


@dataclass(slots=True)
class Registration:
    """A module is about to get a parameter, a buffer or a child."""

    module: nn.Module
    name: str
    value: object


@dataclass(slots=True)
class OptimizerBuilt:
    optimizer: Optimizer
    site: Site | None


@dataclass(slots=True)
class OptimizerStep:
    """It is about to step. If it has a closure, the gradients are not there yet."""

    optimizer: Optimizer


@dataclass(slots=True)
class OptimizerStepped:
    optimizer: Optimizer


@dataclass(slots=True)
class Scaled:
    """GradScaler has scaled a loss."""


@dataclass(slots=True)
class Unscaling:
    """GradScaler is about to take `scale` off the optimizer's gradients, or to have a fused step do so."""

    optimizer: Optimizer
    scale: Tensor
    is_scale_known: bool  # the job has asked for it, at some time


@dataclass(slots=True)
class ScalerStepped:
    """The optimizer's step was skipped if any of `overflows` is not 0."""

    optimizer: Optimizer
    scale: Tensor
    overflows: list[Tensor]


@dataclass(slots=True)
class StepEnd:
    """The last chance to ask for this step's readings. In a step of very many backward passes, it comes on the way."""


@dataclass(slots=True)
class Closing:
    """A block is ending: the last chance to report to it."""

    is_last: bool
    has_failed: bool
    is_settled: bool = False  # it comes twice: before the last readings, and after


Event = TypeVar("Event")


class Events:
    def __init__(self) -> None:
        self._handlers: defaultdict[type, list[Any]] = defaultdict(list)

    def on(self, kind: type[Event], handler: Callable[[Event], None]) -> None:
        self._handlers[kind].append(handler)

    def handlers(self, kind: type[Event]) -> list[Callable[[Event], None]]:
        """Always the same list, so a hot path can keep it, and build no event while it is empty."""
        return self._handlers[kind]

    def emit(self, event: object) -> None:
        for handler in self._handlers[type(event)]:
            handler(event)

    def clear(self) -> None:
        for handlers in self._handlers.values():
            handlers.clear()
