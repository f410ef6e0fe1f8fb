"""What can be subscribed to.

A handler runs in the job's own thread, with `__torch_function__` off. It must keep no tensor that has history, and do
its own tensor operations under `unobserved`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from repros.watch.operators import Operator, tensors_in
from repros.watch.sites import Site

if TYPE_CHECKING:
    from repros.watch.flow import TensorRecord

Attached = dict[object, Any]  # each subscriber's own record, under the subscriber: it lives as long as its holder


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
        *("__weakref__", "attached", "had_history", "hooks", "is_from_forward", "kept", "made_by"),
        *("node_number", "recomputed", "required_grad", "site", "token", "version"),
    )

    def __init__(self, site: Site | None, node_number: int, hooks: Literal["user", "checkpoint"] | None) -> None:
        self.site, self.node_number, self.hooks = site, node_number, hooks
        self.kept: Tensor | None = None  # what autograd would hold, and check the version of. Under hooks there is none
        self.version = 0
        self.required_grad: bool | None = None  # if it is kept as it is
        self.had_history = False  # and is kept with it
        self.made_by: str | None = None  # the node's name, if it is that node's own output
        self.is_from_forward = False  # in backward, a device's thread has node numbers of its own
        self.attached: Attached = {}
        self.recomputed: Saved | None = None  # what a non-reentrant checkpoint has made in its place, until it is read
        self.token: object = None  # the watch's own

    def another(self) -> Saved:
        """For a further tensor that was kept with this one."""
        other = Saved(self.site, self.node_number, self.hooks)
        other.token = self.token
        return other


@dataclass(slots=True)
class Write:
    """`targets` are about to be written. To hear when they have been, use `Watch.after_write`."""

    operator: Operator
    targets: list[Tensor]
    first_node: int  # the number of the first autograd node that this call can make
    afterwards: list[Callable[[], object]]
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
    """The user's pack hook, or a checkpoint's, has returned, for a save that may be `Unpacked` later."""

    saved: Saved
    tensor: Tensor


@dataclass(slots=True)
class Read:
    """Autograd unpacks a saved tensor. This slows every step, so prefer `FlaggedRead`."""

    saved: Saved
    tensor: Tensor
    stale: bool  # its version has moved, so autograd's error comes next
    nested: bool  # on behalf of another read's unpack hook


@dataclass(slots=True)
class FlaggedRead(Read):
    """One that is stale, or is under hooks, or has something attached. See also `Watch.flag_every_read`."""


@dataclass(slots=True)
class Unpacked:
    """What the user's or a checkpoint's hook has unpacked goes to Python: in `ctx.saved_tensors`, or as an input."""

    saved: Saved
    tensor: Tensor


@dataclass(slots=True)
class Handed:
    """The new object that autograd has made of what was `Unpacked`, and that Python gets."""

    tensor: Tensor


@dataclass(slots=True)
class KeptOnContext:
    """A Function's forward puts tensors, or an empty container, in `ctx`'s attribute. No `Read` will follow."""

    ctx: Any
    name: str
    saved: Saved


@dataclass(slots=True)
class FunctionBackwardStart:
    """Of an `autograd.Function` that is not torch's own."""

    ctx: Any
    gradients: Sequence[object]


@dataclass(slots=True)
class FunctionBackwardEnd:
    ctx: Any
    gradients: list[Tensor]
    has_raised: bool


@dataclass(slots=True)
class Listed:
    """`tolist` has given Python the tensor's values, which takes no operator."""

    tensor: Tensor


@dataclass(slots=True)
class AddressTaken:
    """The tensor's address has left torch, so from now on a write may come with no operator."""

    tensor: Tensor


@dataclass(slots=True)
class StorageShrunk:
    """A storage's memory is about to be given up, while its tensors live on."""

    key: int


@dataclass(slots=True)
class Gathered:
    """FSDP2 has filled `whole` from every rank's shard, of which this rank's is `shard`."""

    whole: Tensor
    shard: Tensor


@dataclass(slots=True)
class Operation:
    """An operator other than a view has run. This is slow, so for a checkpoint's alone use `Watch.in_checkpoint`.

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
        return tensors_in([self.operator.function_for(args)(*args, **kwargs)])


@dataclass(slots=True)
class TensorMade:
    """The flow has a new record. This comes only in steps that are watched closely."""

    record: TensorRecord
    tensor: Tensor


@dataclass(slots=True)
class Aliased:
    """`detach` or `.data` has given `alias`. This comes only in steps that are watched closely."""

    tensor: Tensor
    alias: Tensor
    site: Site | None


@dataclass(slots=True)
class CheckpointStart:
    """A checkpoint's forward, or a recomputation."""

    checkpoint: Checkpoint
    recomputing: bool
    function: object  # this and the arguments are known only for a reentrant one
    arguments: Sequence[object]
    watchers: list[Callable[[Operation], object]] = field(default_factory=list)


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
    # So far, each node of the forward whose saves it has read: the node's number, and the line that saved.
    read: dict[int, Site | None] = field(default_factory=dict)
    attached: Attached = field(default_factory=dict)


@dataclass(slots=True)
class BackwardEnd:
    start: BackwardStart
    error: BaseException | None
    gradients: Sequence[Tensor | None] = ()  # what grad() returns


@dataclass(slots=True)
class TracedBackwardFailed:
    """Under a tracer or the compiler, where there is no other event. Use no tensor."""

    error: BaseException


@dataclass(slots=True)
class WorldStart:
    """There is a default process group."""

    rank: int
    size: int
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
    """A collective, a send or a receive is about to be issued. So is `new_group`, of which every rank hears."""

    name: str  # as in torch.distributed: all_reduce
    group: Group
    tensors: Sequence[Tensor] = ()
    root: int | None = None  # within the group
    is_queued: bool = False  # on a device, as NCCL's are: the call, and a wait for it, return before it has run
    is_wait_seen: bool = False  # a wait for it will be `Waited`. It is not if C++ waits
    reduction: str | None = None  # as in ReduceOp: SUM
    sent: int | list[int] | None = None  # the bytes for every rank of the group, or for each, if it deals them out
    expected: int | list[int] | None = None
    peer: int | None = None  # within the group, of a send or of a receive that names its source
    tag: int = 0


@dataclass(slots=True)
class Waited:
    """In a job with several groups, Python has waited for a collective, or taken another way to learn of its end."""


@dataclass(slots=True)
class DdpBuilt:
    """DDP has been put round a module."""

    ddp: Any


@dataclass(slots=True)
class DdpForward:
    """It is about to run, or DDP has refused with `error`."""

    ddp: Any
    error: RuntimeError | None = None


@dataclass(slots=True)
class DdpForwardEnd:
    """Its module has returned."""

    ddp: Any


@dataclass(slots=True)
class Registration:
    """A module is about to get a parameter, a buffer or a child."""

    module: nn.Module
    name: str
    value: object


@dataclass(slots=True)
class Forward:
    """A module is about to be called, from outside any other. To hear when that ends, use `Watch.after_forward`.

    Neither this nor `ModuleCalled` comes once anything has been compiled.
    """

    module: nn.Module
    inputs: Sequence[object]  # those given by keyword too
    afterwards: list[Callable[[], object]]
    output: object = None  # once it has returned


@dataclass(slots=True)
class CompiledCall:
    """What `torch.compile` has made is about to be called. To hear when that ends, use `Watch.after_forward`."""

    module: nn.Module | None  # unless it is a plain function
    inputs: Sequence[object]
    first_node: int  # the number of the first autograd node that it can make
    afterwards: list[Callable[[], object]]
    output: object = None


@dataclass(slots=True)
class TorchCall:
    """One of torch's functions, or a tensor's method, is about to be called. See also `Watch.after_call`.

    It comes on the thread that subscribed, and not in backward or in compiled code, for which one must subscribe to
    `CompiledCall` too. It is slow, and keeps attention layers in eval mode off their fused path.
    """

    function: Any
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    first_node: int
    afterwards: list[Callable[[], object]]
    access: Literal["", "attribute", "assignment"] = ""  # if `name` is that of an attribute, such as `data` or `T`
    result: object = None
    error: Exception | None = None


@dataclass(slots=True)
class FunctionCall:
    """An `autograd.Function` that is not torch's own is about to be applied. See also `Watch.after_call`.

    It does not come once anything has been compiled.
    """

    function: type
    args: Sequence[Any]
    kwargs: dict[str, Any]
    afterwards: list[Callable[[], object]]
    result: object = None
    error: BaseException | None = None


@dataclass(slots=True)
class ModuleCopied:
    """It was made by `deepcopy` or by unpickling, so there is no `Registration`."""

    module: nn.Module


@dataclass(slots=True)
class ModuleCalled:
    """Its forward and its hooks have returned. This slows every call, so hear it only `during` a short while."""

    module: nn.Module
    inputs: Sequence[object]
    output: object


@dataclass(slots=True)
class ModeSet:
    """By `train()` or `eval()`. It does not come for the children that this call reaches."""

    module: nn.Module


@dataclass(slots=True)
class StateTaken:
    """`state_dict` has returned. It does not come for a module's children."""

    owner: nn.Module | Optimizer
    state: Any


@dataclass(slots=True)
class StateLoading:
    """`load_state_dict` is about to run. To hear when it has returned, use `Watch.after_load`."""

    owner: nn.Module | Optimizer
    state: Any
    afterwards: list[Callable[[], object]]


@dataclass(slots=True)
class StateLoaded:
    owner: nn.Module | Optimizer
    state: Any
    result: Any  # a module's missing and unexpected keys


@dataclass(slots=True)
class FileSaved:
    """By `torch.save`, or by safetensors."""

    content: object


@dataclass(slots=True)
class FileLoaded:
    """By `torch.load`, or by safetensors."""

    content: object


@dataclass(slots=True)
class Seeded:
    """A random generator starts from `state`. A torch.Generator is seen at each draw, and not where it is seeded."""

    generator: str  # in words
    state: int | None  # as by `global_state`. That of a new RandomState is not known
    site: Site | None
    is_global: bool = False
    draws: str | None = None  # "order" or "floats", if that is known
    rows: int | None = None  # of the tensor that a torch.Generator fills
    is_in_a_loader: bool = False  # its sampler or IterableDataset is back at the state that the epoch began with

    @property
    def line(self) -> object:
        """With its callers, since one helper may seed for many purposes."""
        return self.generator, self.site and (self.site[:2], self.site.callers)


@dataclass(slots=True)
class Redrawn:
    """Random numbers are about to take the place of a tensor's values, as in `reset_parameters`."""

    tensor: Tensor


class Fetch(NamedTuple):
    """What went into one batch."""

    digest: int  # of its values
    seeded: list[Seeded]  # for it
    inherited: list[Seeded]  # if it is a worker's first: the other generators that were drawn from, as they were before
    rows: Sequence[int] = ()  # in a stream's worker: a digest of each sample of its first tensor


class Epoch:
    """One pass of a DataLoader. It is filled in as the pass goes on, and holds nothing of the job's."""

    def __init__(self, places: dict[str, Site | None], dataset: int, is_stream: bool, workers: int) -> None:
        self.places = places  # the loop, and those of the loader, sampler, epoch and dataset that are known
        self.line = (loop := places["loop"]) and loop[:2]
        self.dataset, self.is_stream, self.workers = dataset, is_stream, workers  # by a number; an IterableDataset
        self.at_start: list[Seeded] = []  # what was seeded as it began, and what its sampler drew from
        self.order: list[list[int]] = []  # of each of the first batches: a digest of each index
        self.fetches: dict[tuple[int, int], Fetch] = {}  # the first few of each worker, or of this process as worker 0
        self.batches = 0
        self.stores_samples = False  # the dataset holds a sequence of its own length, or a stream a long one
        self.has_more = True  # than it has given, as far as is known
        self.is_looped = False  # by a `for`, and not by `next`
        self.seeded_at: Site | None = None  # of torch's global generator, from which its workers' seeds are drawn
        self.failure = ""  # the watch's own, in a worker

    def seeds_of_samples(self) -> Iterator[tuple[int, Seeded]]:
        """With their indices, from the lines that seeded once for each sample of a batch."""
        for (worker, turn), fetch in self.fetches.copy().items():
            for indices in self.order[turn * max(self.workers, 1) + worker :][:1]:
                for site in {each.site for each in fetch.seeded if each.state is not None}:
                    if len(own := [each for each in fetch.seeded if each.site == site]) == len(indices):
                        yield from zip(indices, own, strict=True)


@dataclass(slots=True)
class EpochStart:
    """A DataLoader has given an iterator."""

    loader: Any
    iterator: Any
    epoch: Epoch


@dataclass(slots=True)
class BatchLoaded:
    iterator: Any
    batch: object
    epoch: Epoch


@dataclass(slots=True)
class EpochEnd:
    """The iterator has run out."""

    epoch: Epoch


@dataclass(slots=True)
class SchedulerBuilt:
    """It has set its optimizer's first rate. A subclass's own `__init__` may still be running."""

    scheduler: Any
    site: Site | None


@dataclass(slots=True)
class SchedulerStepped:
    """Not the step that its constructor takes, nor that of a subclass whose `step` does not call torch's."""

    scheduler: Any
    site: Site | None
    metric: object  # what ReduceLROnPlateau was given


@dataclass(slots=True)
class GradientsCleared:
    """By `zero_grad`."""

    owner: nn.Module | Optimizer


@dataclass(slots=True)
class OptimizerBuilt:
    optimizer: Optimizer
    site: Site | None


@dataclass(slots=True)
class OptimizerStep:
    """It is about to step."""

    optimizer: Optimizer
    has_closure: bool = False  # so the gradients are not there yet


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
    """The last chance to ask for this step's reads. In a step of very many backward passes, it comes on the way."""


@dataclass(slots=True)
class Closing:
    """A block is ending: the last chance to ask for a read."""

    is_last: bool
    has_failed: bool
    is_cut_short: bool  # by --steps or --stop, so what the job has not done it may have been about to do


@dataclass(slots=True)
class Closed:
    """What was asked for on `Closing` has been read. Reports still reach the block."""

    is_last: bool
    has_failed: bool
    is_cut_short: bool  # by --steps or --stop, so what the job has not done it may have been about to do


ALL = frozenset(each for each in list(globals().values()) if isinstance(each, type) and is_dataclass(each)) - {
    Checkpoint, Operator
}  # fmt: skip
