"""In a step that is watched closely: which operator made each tensor, and from what.

Unlike autograd's graph it goes on across `detach`, `no_grad` and integers. It holds no tensor, and lasts two steps.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from repros.watch.graph import history_of
from repros.watch.identities import Identities
from repros.watch.memory import whole_of
from repros.watch.sites import Site

_C: Any = torch._C
_STATES = _PLAIN, _FROZEN, _LEAF, _HISTORY = range(4)  # aliases of one storage differ in what autograd knows of them
_ORDER = itertools.count()


@dataclass(slots=True, eq=False)
class Made:
    """One tensor's values. With no `op` they were found: a parameter, data, or a part of its parents."""

    op: str | None
    site: Site | None
    parents: Sequence[Made] = ()
    size: int = -1  # its elements
    is_attached: bool = False  # it requires a gradient
    is_float: bool = True
    parameter: int | None = None  # the id of the leaf that it is
    is_update: bool = False  # that leaf was written to. No gradient goes on to what it was written from
    node: int | None = None  # the number of the node that is its history
    context: Context | None = None
    attached: dict[object, Any] = field(default_factory=dict)
    order: int = field(default_factory=_ORDER.__next__)


@dataclass(frozen=True, slots=True)
class Context:
    """What an operator ran under."""

    has_grad: bool
    grad_off: Site | None  # the `no_grad` or the like, if it was seen
    in_function: bool  # a custom Function's forward, where gradients are always off
    in_autocast: bool
    reentrant: Any  # the outermost reentrant `Checkpoint`
    in_ddp: bool


def mark() -> int:
    """Whatever is made from now on has a higher order."""
    return next(_ORDER)


def ancestry(roots: Iterable[Made], stop_at: Callable[[Made], bool] = lambda _: False) -> list[Made]:
    """`roots` and all that they were made from, oldest first, without going past one to `stop_at`."""
    pending, seen = list(roots), set()
    while pending:
        if (made := pending.pop()) not in seen:
            seen.add(made)
            if not stop_at(made):
                pending += made.parents
    return sorted(seen, key=lambda made: made.order)


def _key(tensor: Tensor) -> int:
    try:
        return int(_C._storage_id(tensor))
    except RuntimeError:
        return 0


class _Step:
    def __init__(self) -> None:
        self.made: list[Made] = []
        self.by_storage: dict[tuple[int, int], Made] = {}
        self.storages: dict[int, StorageWeakRef] = {}  # they keep the keys unique
        self.by_node: dict[tuple[bool, int], tuple[int, Made | None]] = {}  # with its thread
        self.exits: list[Made] = []


class Flow:
    def __init__(self) -> None:
        self._now, self._before = _Step(), _Step()
        self.identities = Identities()
        self.on_made: list[Callable[[Made, Tensor], None]] = []

    def age(self) -> None:
        for made in self._before.made:
            made.parents = ()
        self._now, self._before = _Step(), self._now
        self.identities.forget()

    def clear(self) -> None:
        self.age()
        self.age()
        self.on_made.clear()

    @property
    def exits(self) -> list[Made]:
        """Where this step's values left torch, for Python or NumPy."""
        return self._now.exits

    def since(self, order: int = -1) -> list[Made]:
        """All of these two steps that is newer than a `mark`."""
        return [made for step in (self._before, self._now) for made in step.made if made.order > order]

    def uses(self, parameters: Container[int | None], since: int = -1) -> list[Made]:
        """What operators made straight from any of these."""
        direct: set[Made] = set()
        found = []
        for made in self.since():
            is_use = any(parent in direct for parent in made.parents)
            if made.parameter in parameters or (is_use and made.op is None):
                direct.add(made)
            elif is_use and made.order > since:
                found.append(made)
        return found

    def _id(self, leaf: Tensor) -> int:
        return self.identities.of_parameter(leaf) or id(leaf)

    def _state(self, whole: Tensor) -> int:
        if not whole.requires_grad:
            return _FROZEN if self.identities.of_parameter(whole) else _PLAIN
        return _LEAF if history_of(whole) is None else _HISTORY

    def _find(self, key: int, state: int) -> Made | None:
        return self._now.by_storage.get((key, state)) or self._before.by_storage.get((key, state))

    def of(self, tensor: Tensor) -> Made | None:
        """A custom Function's output gets its history only after it has been made."""
        key, state = _key(tensor), self._state(whole_of(tensor))
        return self._find(key, state) or self._find(key, _PLAIN)

    def add(self, made: Made, tensor: Tensor | None = None) -> Made:
        self._now.made.append(made)
        if tensor is not None:
            for handler in self.on_made:
                handler(made, tensor)
        return made

    def place(self, made: Made, tensor: Tensor) -> None:
        """From now on, `made` is what `tensor` holds."""
        if key := _key(tensor):
            self._now.by_storage[key, self._state(whole_of(tensor))] = made
            if key not in self._now.storages:
                self._now.storages[key] = StorageWeakRef(tensor.untyped_storage())

    def read(self, tensor: Tensor, site: Site | None) -> Made:
        whole = whole_of(tensor)
        key, state = _key(tensor), self._state(whole)
        # An optimizer writes unwatched, so a leaf is looked at anew in each step.
        made = self._now.by_storage.get((key, state)) if state in (_LEAF, _FROZEN) else self.of(tensor)
        if made is None:
            made = self._found(tensor, whole, key, state, site)
        if made.size == tensor.numel():
            return made
        part = Made(None, site, (made,), tensor.numel(), made.is_attached, made.is_float, context=made.context)
        part.parameter, part.is_update = made.parameter, made.is_update
        return self.add(part, tensor)

    def _found(self, tensor: Tensor, whole: Tensor, key: int, state: int, site: Site | None) -> Made:
        made = Made(None, site, (), whole.numel(), whole.requires_grad, tensor.is_floating_point())
        is_parameter = self.identities.of_parameter(whole) is not None
        if state == _LEAF:
            made.parameter = self._id(whole)
            if not is_parameter and (plain := self._find(key, _PLAIN)):  # as after requires_grad_()
                made.parents = (plain,)
        if state != _HISTORY and not made.parents and (source := self._find(key, _HISTORY)):
            made.op, made.parents = "rewrapped", (source,)
        self.place(made, whole)
        return self.add(made, whole)

    def wrote(self, made: Made, tensor: Tensor) -> None:
        """`made` is an operator's output, which may be a part of an older tensor."""
        whole = whole_of(tensor)
        key, state = _key(tensor), self._state(whole)
        if state == _LEAF:
            made.parameter, made.is_update = self._id(whole), True
        self.add(made, tensor)
        if key in self._now.storages:  # as through `.data`, which changes the tensor that it came from too
            for other in set(_STATES) - {state}:
                if rest := self._now.by_storage.get((key, other)):
                    self._now.by_storage[key, other] = self._joined(made, rest)
        if whole.numel() > made.size and (rest := self.of(whole)):
            made = self._joined(made, rest)
        self.place(made, tensor)

    def _joined(self, part: Made, rest: Made) -> Made:
        made = Made(None, part.site, (part, rest), is_attached=part.is_attached or rest.is_attached)
        made.parameter, made.is_update = rest.parameter, rest.parameter is not None
        return self.add(made)

    def made_nodes(self, numbers: range, made: Made, in_backward: bool) -> None:
        """Each thread numbers its own nodes, so a number that two have used names neither."""
        thread = threading.get_ident()
        for number in numbers:
            first = self._now.by_node.setdefault((in_backward, number), (thread, made))
            if first[0] != thread:
                self._now.by_node[in_backward, number] = 0, None

    def maker_of(self, node_number: int, in_backward: bool = False) -> Made | None:
        key = in_backward, node_number
        return (self._now.by_node.get(key) or self._before.by_node.get(key) or (0, None))[1]
