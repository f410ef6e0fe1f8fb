"""Follow a checkpointed block from its forward into its recomputation.

A block saves little or nothing, but its recomputation reads the parameters and buffers again. If one
was overwritten meanwhile, whatever is computed from it and then saved may be wrong too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from repros.explainer.ledger import Saved
from repros.explainer.memory import Span, is_readable, key_of, same_values, unobserved
from repros.explainer.operators import Operator
from repros.explainer.sites import Site
from repros.explainer.state import State

Rerun = Callable[[dict[int, Tensor]], Sequence[Tensor]]  # the operator again, with arguments replaced by id


class _Spoiled(NamedTuple):
    span: Span  # keeps its key unique
    origin: Saved
    right: Tensor | None  # what the forward had computed there, if that is known


class Block:
    def __init__(self, state: State, site: Site | None, inputs: Iterable[Tensor] = ()) -> None:
        self._state, self.site = state, site
        self.recomputing_in: FrameType | None = None
        self.with_history: dict[Any, str] | None = None  # a reentrant block collects these: grad_fn, and how it came
        self._inputs = {id(tensor) for tensor in inputs}
        self._made: set[int] = set()
        self._captured: dict[tuple[object, ...], Saved] = {}
        self._by_object: dict[int, Saved] = {}  # assigning to `.data` moves a tensor from its place
        self._spoiled: dict[int, _Spoiled] = {}
        self._saves: list[weakref.ref[Saved]] = []
        self._saves_recomputed = 0

    def saw(self, operator: Operator, read: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        if self.recomputing_in is None:
            self._in_forward(operator, read, outputs)
        else:
            with unobserved():
                self._in_recomputation(operator, read, outputs, rerun)

    def _in_forward(self, operator: Operator, read: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        for tensor in read:
            if key_of(tensor) in self._made:
                continue
            node = _history(tensor) if tensor.requires_grad else None
            if node and self.with_history is not None:
                self.with_history.setdefault(node, "an attribute or a global")
            if id(tensor) in self._inputs:
                continue
            if not operator.is_view or isinstance(tensor, nn.Parameter):
                self._capture(tensor)
            # Autocast's cache hands the forward an earlier cast, and the recomputation the weight itself.
            if node and node.name() == "ToCopyBackward0" and hasattr(source := node.next_functions[0][0], "variable"):
                self._capture(source.variable)
        if (not operator.is_view and not operator.written) or operator.is_batch_norm:
            self._made.update(map(key_of, outputs))

    def _capture(self, tensor: Tensor) -> None:
        if is_readable(tensor) and (span := Span(tensor)).place not in self._captured:
            saved = self._captured[span.place] = self._by_object[id(tensor)] = Saved(tensor, self._state.here(), -1)
            saved.span = span
            self._state.ledger.add(saved, tensor)

    def _in_recomputation(
        self, operator: Operator, read: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun
    ) -> None:
        if operator.is_view:  # it may leave out the part that changed, unless all of the tensor is new
            read = [each for each in read if self._has_moved(each)]
        wrong = [(tensor, origin) for tensor in read if (origin := self.origin(tensor))]
        if operator.written:
            wrong += [(tensor, self._spoiled[key_of(tensor)].origin) for tensor in outputs if self._has_spoiled(tensor)]
        if not wrong:
            return
        # Run it on the old values too: ones_like, say, or a lookup of other rows, gives the same either way.
        old = {id(each): right for each, origin in wrong if (right := self._right(each, origin)) is not None}
        rights = rerun(old) if operator.is_pure and all(id(each) in old for each, _ in wrong) else ()
        for at, output in enumerate(outputs):
            right = rights[at] if len(rights) == len(outputs) else None
            if is_readable(output) and (right is None or not same_values(output, right)):
                self._spoiled[key_of(output)] = _Spoiled(Span(output), wrong[0][1], right)

    def _has_moved(self, tensor: Tensor) -> bool:
        if id(tensor) not in self._by_object or not is_readable(tensor):
            return False
        return Span(tensor).place not in self._captured and not self._has_spoiled(tensor)

    def _has_spoiled(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._spoiled

    def _right(self, tensor: Tensor, origin: Saved) -> Tensor | None:
        """The values that the forward saw in place of the spoiled `tensor`."""
        if not self._has_spoiled(tensor):
            return origin.before
        span, _, right = self._spoiled[key_of(tensor)]
        if right is None or Span(right).place[1:] != span.place[1:] or right.dtype != tensor.dtype:
            return None
        return right.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def origin(self, tensor: Tensor) -> Saved | None:
        """The overwritten tensor that `tensor` is, or was recomputed from."""
        key = key_of(tensor)
        if key in self._spoiled:
            return self._spoiled[key].origin
        if key in self._state.ledger.by_key and is_readable(tensor):
            place = Span(tensor).place
            saved = self._captured.get(place) or self._by_object.get(id(tensor))
            if saved and saved.changed_by and saved.span and saved.span.place == place and saved.is_spoiled_in(tensor):
                return saved
        return None

    def add_save(self, saved: Saved) -> None:
        """A non-reentrant checkpoint pairs saved tensors with recomputed ones by their order."""
        if self.recomputing_in is None:
            self._saves.append(weakref.ref(saved))
            return
        if self._saves_recomputed < len(self._saves) and (first := self._saves[self._saves_recomputed]()):
            first.recomputed = saved
        self._saves_recomputed += 1

    def enter(self, recomputing_in: FrameType | None = None) -> None:
        self.recomputing_in, self._saves_recomputed = recomputing_in, 0
        self._state.thread.blocks.append(self)

    def leave(self) -> None:
        self._state.thread.blocks.remove(self)
        if self.recomputing_in is not None and not self._state.keeps_graph:
            self._captured.clear()  # or the optimizer's step would have us copy every parameter
            self._by_object.clear()
        self.recomputing_in = None
        self._made.clear()
        self._spoiled.clear()


def _history(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view made under no_grad whose base has changed since
        return None
