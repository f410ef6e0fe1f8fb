"""Know the job's tensors again, without keeping any alive."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from repros.reduce.program import Ref, Variable
from repros.watch.api import Span, is_readable, is_traced, key_of, unobserved

_ORDERED = {torch.half, torch.bfloat16, torch.float, torch.double, torch.bool, torch.uint8}
_ORDERED |= {torch.int8, torch.int16, torch.int32, torch.int64}  # the dtypes that have a minimum
_MOST_VIEWS = 256  # of one storage


class Unwritable(Exception):
    """A script could not make this argument."""


class Seen(Ref):
    """What is known of a tensor lasts for as long as it is alive, or in a statement."""

    def __init__(self, number: int, facts: Variable, span: Span, is_leaf: bool) -> None:
        super().__init__(number)
        self.facts, self.span, self.is_leaf = facts, span, is_leaf
        self.ranges: list[Tensor] = []  # left on the device, as reading them would stall it

    def update(self, **changes: Any) -> None:
        self.facts = replace(self.facts, **changes)

    def measure(self, tensor: Tensor, only_if_finite: bool = False) -> None:
        if tensor.numel() and tensor.dtype in _ORDERED:
            with unobserved():
                ends = torch.stack([tensor.detach().min(), tensor.detach().max()])  # on 2.1, aminmax takes no float16
                if only_if_finite and self.ranges:
                    ends = ends.where(ends.isfinite().all(), self.ranges[-1])
                self.ranges[1:] = [ends]

    def variable(self) -> Variable:
        try:
            with unobserved():
                ends = [each.tolist() for each in self.ranges]
        except RuntimeError:  # after an assertion on the device
            ends = []
        return replace(self.facts, extremes=tuple(end for each in ends for end in each))


@dataclass
class _Storage:
    is_fresh: bool  # no statement has made or read its values
    views: dict[int, Seen] = field(default_factory=dict)  # by each tensor's id, oldest first


class Tensors:
    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._numbers, self._swept_at = itertools.count(), 0

    def add(self, tensor: Tensor, requires_grad: bool, is_leaf: bool = False) -> Seen:
        if len(self._storages) > 2 * self._swept_at:
            alive = (each for each in self._storages.items() if not next(iter(each[1].views.values())).span.freed)
            self._storages = dict(alive)
            self._swept_at = len(self._storages)
        facts = Variable(
            tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), requires_grad, tensor.device.type
        )
        seen = Seen(next(self._numbers), facts, span := Span(tensor), is_leaf)
        seen.update(is_parameter=isinstance(tensor, nn.Parameter))
        seen.measure(tensor)
        views = self._storages.setdefault(span.key, _Storage(is_leaf)).views
        views.pop(id(tensor), None)
        views[id(tensor)] = seen
        if len(views) > _MOST_VIEWS:
            del views[next(key for key, each in views.items() if not each.is_leaf or each is seen)]
        return seen

    def known(self, tensor: Tensor) -> Seen | None:
        """A Function's results come back as new objects, which are known by their memory."""
        if not (is_usable(tensor) and (storage := self._storages.get(key_of(tensor)))):
            return None
        twins = [] if isinstance(tensor, nn.Parameter) else reversed(storage.views.values())
        place = Span(tensor).place
        candidates = itertools.chain(filter(None, [storage.views.get(id(tensor))]), twins)
        return next((each for each in candidates if each.span.place == place), None)

    def of(self, tensor: Tensor) -> Seen:
        if not is_usable(tensor):
            raise Unwritable
        return self.known(tensor) or self.add(tensor, tensor.requires_grad, is_leaf=True)

    def is_fresh(self, seen: Seen) -> bool:
        return (storage := self._storages.get(seen.span.key)) is None or storage.is_fresh

    def used(self, seen: Seen) -> None:
        if storage := self._storages.get(seen.span.key):
            storage.is_fresh = False

    def forget(self, seen: Seen) -> None:
        """It will be a new leaf when it is next read."""
        self._storages.pop(seen.span.key, None)


def is_usable(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or is_traced(tensor) or not is_readable(tensor):
        return False
    return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()  # FSDP empties some
