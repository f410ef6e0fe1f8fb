"""What this detector keeps for one saved tensor."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn import Parameter

from repros.explainer.detectors.overwritten.history import WriteHistory, WriteRecord
from repros.watch.api import Flag, Site, Span, events, is_readable, version_of, without_history


class Circumstances(NamedTuple):
    """What decides a finding's wording and its releases."""

    is_carried: bool = False  # its graph is older than the last backward, and this one has a newer use of it too
    is_ddp_alone: bool = False  # only DDP's broadcast reached the version counter that autograd checks
    attribute: str | None = None  # of a Function's `ctx`, if it was kept there and not saved
    doubt: str | None = None  # why this is only a warning


class Suspicion(NamedTuple):
    """A tensor that may have been overwritten. It holds no values, so it can wait for the end of the step."""

    site: Site | None  # the line that saved it
    span: Span
    changes: list[tuple[WriteRecord | None, Flag]]  # each write, with whether things are wrong after it
    shard: Span | None = None  # what was written, if `span` was gathered from that
    circumstances: Circumstances = Circumstances()

    @property
    def is_wrong(self) -> Flag:
        return self.changes[-1][1]


class Taint(NamedTuple):
    """On suspect tensors, and on what has been computed from them."""

    origins: tuple[Suspicion, ...]
    is_wrong: Flag

    @property
    def is_routine(self) -> bool:
        """A kernel or a pointer that only reads is. An operator's write to a saved tensor is not."""
        return not any(write and not write.is_opaque for origin in self.origins for write, _ in origin.changes)

    def only_if(self, flag: Flag) -> Taint:
        """Never wider, or the noise of a kernel that does not repeat itself would count further on."""
        return Taint(self.origins, flag & self.is_wrong.to(flag.device))

    def with_doubt(self, doubt: str) -> Taint:
        origins = (each._replace(circumstances=each.circumstances._replace(doubt=doubt)) for each in self.origins)
        return Taint(tuple(origins), self.is_wrong)


class Entry:
    """One saved tensor, or one part of a wrapper. It dies with its save, and the ledger holds it weakly."""

    span: Span | None = None  # known from the start only where there is no tensor to ask later
    alias: Tensor | None = None  # one to ask, under hooks, where holding it costs no memory
    storage: object = None  # keeps the storage's record alive
    history: WriteHistory | None = None
    bumped_by: WriteRecord | None = None
    unread = False  # backward ignores its values
    released = False  # its memory was freed, to be filled again
    shard: Entry | None = None  # what FSDP2 gathered it from
    checksum: Tensor | None = None  # until it is read, if it is audited
    taint: Taint | None = None
    right: Tensor | None = None  # what a recomputation should have given, if it is tainted and that is known
    wholes: list[Entry] | None = None  # of a checkpoint that read it, perhaps as a view of a tensor that then moves
    moves = 0

    def __init__(self, saved: events.Saved, source: int, order: int) -> None:
        """`source` is the address of the tensor object, which assigning to `.data` takes to other memory."""
        self.kept, self.version, self.site, self.node_number = saved.kept, saved.version, saved.site, saved.node_number
        self.source, self.order = source, order

    @property
    def is_stale(self) -> bool:
        """Whether autograd's own check will fail."""
        return self.kept is not None and version_of(self.kept) != self.version

    def remember(self, tensor: Tensor, may_hold: bool) -> None:
        """Where a tensor under hooks lies, if that can be told. Holding it is cheaper than describing it."""
        if type(tensor) is Parameter:  # its module holds it anyway
            self.alias = tensor
        elif may_hold:
            self.alias = without_history(tensor) if tensor.requires_grad else tensor
        elif is_readable(tensor):
            self.span = Span(tensor)

    def where(self) -> Span | None:
        tensor = self.alias if self.kept is None else self.kept
        if self.span is None and tensor is not None and is_readable(tensor):
            self.span, self.alias = Span(tensor), None
        return self.span
