"""Follow changed values from operator to operator, and keep only the results that prove to differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from repros.explainer.detectors.overwritten.entry import Suspicion, Taint
from repros.explainer.detectors.overwritten.proof import change_of, is_proved
from repros.watch.api import Span, Watch, events, is_readable, key_of, parts_in, values


class Spoiled(NamedTuple):
    span: Span  # keeps its key unique
    taint: Taint
    right: Tensor | None  # what would be there without the write, if that is known
    is_scratch: bool = False  # it may hold no values, so it counts only once another operator reads it


def _rerun(operation: events.Operation, swaps: dict[int, Tensor]) -> list[Tensor]:
    """Its outputs with some arguments swapped, or none if it cannot be run again."""
    if not operation.operator.is_pure or not all(map(is_readable, operation.read)):
        return []
    try:
        return operation.again(swaps)
    except (RuntimeError, IndexError):  # the old values no longer fit
        return []


def joined(taints: Sequence[Taint]) -> Taint | None:
    if not taints:
        return None
    # One suspicion for each tensor, however many ways it came by.
    origins: dict[int, Suspicion] = {id(each.span): each for taint in taints for each in taint.origins}
    return Taint(tuple(origins.values()), values.any_of([taint.is_wrong for taint in taints]))


class Spread:
    """`origin` tells of a tensor that no operator here has spoiled. Use it under `unobserved`."""

    def __init__(self, watch: Watch, origin: Callable[[Tensor], Spoiled | None]) -> None:
        self._watch, self._origin = watch, origin
        self.spoiled: dict[int, Spoiled] = {}  # by storage

    def of(self, tensor: Tensor) -> tuple[Taint, Tensor | None] | None:
        """Its taint, with the right values."""
        if (origin := self.spoiled.get(key_of(tensor)) or self._origin(tensor)) is None:
            return None
        span, taint, right, _ = origin
        if right is not None and (here := Span(tensor)).place != span.place:
            if Span(right).place[1:] != span.place[1:] or here.place[4:] != span.place[4:]:
                return taint, None
            right = right.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return (taint, None) if right is None else (taint.only_if(values.differs(tensor, right)), right)

    def through(self, operation: events.Operation) -> tuple[Taint | None, list[Spoiled]]:
        """From its inputs to its outputs. Returns whether any output is wrong, and each of them."""
        if len(self.spoiled) % 16 == 0:
            self.spoiled = {key: each for key, each in self.spoiled.items() if not each.span.freed}
        operator = operation.operator
        outputs = [each for each in parts_in(operation.outputs) if is_readable(each)]
        wrong = {id(t): known for t in parts_in(operation.read) if is_readable(t) and (known := self.of(t))}
        taints = [taint for taint, _ in wrong.values()]
        if operator.written and not operator.is_batch_norm:  # whose output ignores them
            taints += [self.spoiled[key_of(each)].taint for each in outputs if key_of(each) in self.spoiled]
        if (taint := joined(taints)) is None:
            return None, []
        # Run it on the old values too: ones_like, say, or a lookup of other rows, gives the same either way.
        old = {key: right for key, (_, right) in wrong.items() if right is not None}
        rights = _rerun(operation, old) if len(old) == len(wrong) else []
        if rights and not operation.outputs:  # a checkpoint stopped it, at its last save
            outputs = _rerun(operation, {})
        controls = _rerun(operation, old) if rights else []
        if len(outputs) == len(rights) == len(controls) > 0:
            change = change_of((old[id(each)], each) for each in operation.read if id(each) in old)
            scratch, made = set(map(id, operation.scratch(outputs))), []
            for output, right, control in zip(outputs, rights, controls, strict=True):
                if id(output) in scratch:
                    made.append(Spoiled(Span(output), taint, right, is_scratch=True))
                else:
                    is_wrong = is_proved(self._watch, output, right, control, change)
                    made.append(Spoiled(Span(output), taint.only_if(is_wrong), right))
            taint = joined([each.taint for each in made if not each.is_scratch])
        else:
            made = [Spoiled(Span(each), taint, None) for each in outputs]
        self.spoiled |= {each.span.key: each for each in made}
        return taint, made
