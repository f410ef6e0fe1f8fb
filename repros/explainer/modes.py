"""See every write, as the operator that makes it passes the dispatcher."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from repros import compat
from repros.explainer import operators
from repros.explainer.ledger import Saved, Write
from repros.explainer.memory import Span, is_readable, key_of, unobserved
from repros.explainer.operators import Operator, tensors_in
from repros.explainer.overwritten import agent_of
from repros.explainer.state import State

_C: Any = torch._C
# A mode runs with these layers off, but kernels that call other operators count on them.
_LAZY_VIEWS = (_C._dispatch_key_parse("Conjugate"), _C._dispatch_key_parse("Negative"))


@contextlib.contextmanager
def _layer_on(key: Any) -> Iterator[None]:
    was_off = _C._dispatch_tls_is_dispatch_key_excluded(key)
    _C._dispatch_tls_set_dispatch_key_excluded(key, False)
    try:
        yield
    finally:
        _C._dispatch_tls_set_dispatch_key_excluded(key, was_off)


def write_to(state: State, target: Tensor, op: str, agent: str = "") -> Write:
    span = Span(target) if is_readable(target) else None
    return Write(state.here(), op, span, agent or agent_of(sys._getframe(1)))


def _rerun(call: Callable[..., Any], args: Any, kwargs: Any, swaps: dict[int, Tensor]) -> list[Tensor]:
    """The call's outputs with some arguments swapped, or none if it cannot be made."""
    if not all(map(is_readable, tensors_in([*args, *kwargs.values()]))):
        return []
    args, kwargs = tree_map(lambda each: swaps.get(id(each), each), (args, kwargs))
    try:
        return list(tensors_in([call(*args, **kwargs)]))
    except (RuntimeError, IndexError):  # the old values no longer fit
        return []


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, state: State) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._state = state
        self._known: dict[int, tuple[Operator, Callable[..., Any], object]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compile` does that, without a wrapper round each call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would run eagerly, and so differently

    @compat.never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = self._known.get(id(func))
        if known is None:
            known = self._known[id(func)] = operators.describe(func), getattr(func, "_op", func), func
        operator, call, _ = known
        if operator.may_conjugate:
            for key in _LAZY_VIEWS:  # the dispatcher restores them when we return
                _C._dispatch_tls_set_dispatch_key_excluded(key, False)
        # An optimizer's many writes mostly come when nothing is saved.
        needs_care = operator.bumps_inside or (operator.written and self._state.ledger.by_key)
        if not needs_care and not self._state.thread.blocks:
            return call(*args, **kwargs) if kwargs else call(*args)
        with _C.DisableTorchFunction():
            return self._observe(operator, call, args, kwargs or {})

    def _observe(self, operator: Operator, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        ledger = self._state.ledger
        targets = operator.targets(args, kwargs)
        at_risk = [each for t in targets if key_of(t) in ledger.by_key for each in self._prepare(operator, t, args)]
        if operator.bumps_inside:  # as with foreach on the CPU or a collective, whose error would otherwise vanish
            with _layer_on(_C.DispatchKey.ADInplaceOrView):
                result = call(*args, **kwargs)
        else:
            result = call(*args, **kwargs)
        for saved, write in at_risk:
            with unobserved():
                ledger.after_write(saved, write, finished=not operator.leaves_values)
        if blocks := self._state.thread.blocks:
            read = [t for t in tensors_in([*args, *kwargs.values()]) if not any(t is each for each in targets)]
            for block in blocks:
                block.saw(operator, read, list(tensors_in([result])), partial(_rerun, call, args, kwargs))
        return result

    def _prepare(self, operator: Operator, target: Tensor, args: Sequence[Any]) -> Iterator[tuple[Saved, Write]]:
        records = list(self._state.ledger.on(key_of(target)))
        if operator.fills_own_saves and torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args)):
            this_node = _C._autograd._get_sequence_nr() - 1
            for saved in records:
                # Training-mode backward uses the batch's statistics, not the running ones that it saves.
                saved.unread |= operator.is_batch_norm and saved.node_number == this_node
            records = [saved for saved in records if saved.node_number != this_node]
        if records:
            write = write_to(self._state, target, operator.name, "batch norm" * operator.is_batch_norm)
            with unobserved():
                hit = [s for s in records if self._state.ledger.before_write(s, target, write, operator.bumps_first)]
            yield from ((saved, write) for saved in hit)


class _PythonCalls(TorchFunctionMode):
    """Turns the operator mode on for calls made from Python: by hooks and custom Functions in backward."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self._operators = operators

    @compat.never_compile
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _C._push_on_torch_dispatch_stack(self._operators)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            compat.pop_dispatch_mode()


class Modes:
    """Built-in backward formulas write to no saved tensor, so backward runs them unwatched, at full speed.

    That also keeps them exact: some choose another algorithm under a dispatch mode.
    """

    def __init__(self, state: State) -> None:
        self.operators = _Operators(state)
        self._calls = _PythonCalls(self.operators)

    @contextlib.contextmanager
    def paused(self) -> Iterator[bool]:
        """Turn the operator mode off, and say whether that was done."""
        depth = _C._len_torch_dispatch_stack()
        if not depth or _C._get_dispatch_stack_at(depth - 1) is not self.operators:
            yield False  # off already, or the user's own mode is on top
            return
        compat.pop_dispatch_mode()
        try:
            yield True
        finally:
            _C._push_on_torch_dispatch_stack(self.operators)

    @contextlib.contextmanager
    def watching_python_only(self) -> Iterator[None]:
        with self.paused() as paused, self._calls if paused else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def watching_operators(self) -> Iterator[None]:
        """For a recomputation, which must run exactly as its forward did."""
        depth = _C._len_torch_function_stack()
        if not depth or _C._get_function_stack_at(depth - 1) is not self._calls:
            yield
            return
        _C._pop_torch_function_stack()
        _C._push_on_torch_dispatch_stack(self.operators)
        try:
            yield
        finally:
            compat.pop_dispatch_mode()
            _C._push_on_torch_function_stack(self._calls)
