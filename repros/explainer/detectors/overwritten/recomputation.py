"""Follow a checkpoint's recomputation.

It saves little or nothing, but its recomputation reads the parameters and buffers again. If one was overwritten
meanwhile, whatever is computed from it and then saved may be wrong too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from repros.explainer.detectors.overwritten.captures import Captures
from repros.explainer.detectors.overwritten.entry import Entry, Suspicion, Taint
from repros.explainer.detectors.overwritten.ledger import Ledger
from repros.explainer.detectors.overwritten.proof import change_of, is_proved
from repros.watch.api import Flag, Span, Watch, events, is_readable, key_of, parts_in, parts_of, unobserved, values


class _Spoiled(NamedTuple):
    span: Span  # keeps its key unique
    taint: Taint
    right: Tensor | None  # what the forward had there, if that is known
    is_scratch: bool = False  # it may hold no values, so it counts only once another operator reads it


class _Deferred(NamedTuple):
    """An operator that ran while no tensor could be made, as in Inductor's code."""

    read: list[tuple[Span, list[Entry]]]  # each with what the forward captured of it
    outputs: list[Span]


def _rerun(operation: events.Operation, swaps: dict[int, Tensor]) -> list[Tensor]:
    """Its outputs with some arguments swapped, or none if it cannot be run again."""
    if not operation.operator.is_pure or not all(map(is_readable, operation.read)):
        return []
    try:
        return operation.again(swaps)
    except (RuntimeError, IndexError):  # the old values no longer fit
        return []


class Recomputation:
    def __init__(self, watch: Watch, ledger: Ledger, captures: Captures) -> None:
        self._watch, self._ledger, self.captures = watch, ledger, captures
        self._spoiled: dict[int, _Spoiled] = {}
        self._saving: list[tuple[int, Entry]] = []  # by the operator that is running, each with its key
        self._deferred: list[_Deferred] = []
        self.is_followed = False

    def begin(self) -> bool:
        """Whether this recomputation has to be followed, operator by operator."""
        self.is_followed = self.captures.may_differ() and self._watch.can_use_tensors()
        return self.is_followed

    def end(self, keeps_graph: bool) -> None:
        self.is_followed = False
        self._spoiled.clear()
        self._deferred.clear()
        if not keeps_graph:  # or the optimizer's step would have us copy every parameter
            self.captures.clear()

    def _origin(self, entries: Sequence[Entry]) -> _Spoiled | None:
        """Of a tensor from outside, given its entries."""
        for entry in entries:
            if entry.span is None or not self._ledger.is_suspect(entry) or (now := entry.span.tensor()) is None:
                continue
            if suspicion := self._ledger.suspicion(entry, now):
                right = entry.history.before if entry.history and not suspicion.shard else None
                return _Spoiled(entry.span, Taint((suspicion,), suspicion.is_wrong), right)
        return None

    def _taint(self, tensor: Tensor) -> tuple[Taint, Tensor | None] | None:
        """With the values that the forward saw in its place."""
        if (origin := self._spoiled.get(key_of(tensor)) or self._origin(self.captures.holding(tensor))) is None:
            return None
        span, taint, right, _ = origin
        if right is not None and (here := Span(tensor)).place != span.place:
            if Span(right).place[1:] != span.place[1:] or here.place[4:] != span.place[4:]:
                return taint, None
            right = right.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return (taint, None) if right is None else (_narrowed(taint, values.differs(tensor, right)), right)

    def _defer(self, operation: events.Operation) -> None:
        read = [(Span(each), self.captures.holding(each)) for each in parts_in(operation.read) if is_readable(each)]
        self._deferred.append(
            _Deferred(read, [Span(each) for each in parts_in(operation.outputs) if is_readable(each)])
        )

    def _catch_up(self) -> None:
        """These cannot be run again, so all that they made from a suspect tensor is suspect."""
        deferred, self._deferred = self._deferred, []
        for read, outputs in deferred:
            origins = (self._spoiled.get(span.key) or self._origin(entries) for span, entries in read)
            if taint := _joined([each.taint for each in origins if each]):
                self._spoiled |= {span.key: _Spoiled(span, taint, None) for span in outputs}

    def saved(self, entry: Entry, tensor: Tensor) -> None:
        if not self._watch.can_use_tensors():
            return
        with unobserved():
            self._catch_up()
            parts = parts_of(tensor)
            entry.taint = entry.taint or _joined([known[0] for part in parts if (known := self._taint(part))])
        if parts and self._watch.is_in_operation():
            self._saving.append((key_of(parts[0]), entry))

    def in_recomputation(self, operation: events.Operation) -> None:
        saving, self._saving = self._saving, []
        if operation.operator.only_allocates:
            return
        with unobserved():
            if not self._watch.can_use_tensors():
                self._defer(operation)
                return
            self._catch_up()
            if (taint := self._spread(operation)) is None:
                return
            # An operator saves its outputs before it returns them.
            read = set(map(key_of, parts_in(operation.read)))
            for key, entry in saving:
                if key not in read:
                    known = self._spoiled.get(key)
                    entry.taint = taint if known is None else None if known.is_scratch else known.taint
            self._forget_the_freed()

    def _spread(self, operation: events.Operation) -> Taint | None:
        """From its inputs to its outputs. Returns whether any output is wrong."""
        operator = operation.operator
        outputs = [each for each in parts_in(operation.outputs) if is_readable(each)]
        wrong = {id(t): known for t in parts_in(operation.read) if is_readable(t) and (known := self._taint(t))}
        taints = [taint for taint, _ in wrong.values()]
        if operator.written and not operator.is_batch_norm:  # whose output ignores them
            taints += [self._spoiled[key_of(each)].taint for each in outputs if key_of(each) in self._spoiled]
        if (taint := _joined(taints)) is None:
            return None
        # Run it on the old values too: ones_like, say, or a lookup of other rows, gives the same either way.
        old = {key: right for key, (_, right) in wrong.items() if right is not None}
        rights = _rerun(operation, old) if len(old) == len(wrong) else []
        if rights and not operation.outputs:  # the checkpoint stopped it, at its last save
            outputs = _rerun(operation, {})
        controls = _rerun(operation, old) if rights else []
        if not len(outputs) == len(rights) == len(controls) > 0:
            self._spoiled |= {key_of(each): _Spoiled(Span(each), taint, None) for each in outputs}
            return taint
        change = change_of((old[id(each)], each) for each in operation.read if id(each) in old)
        scratch, exacts = set(map(id, operation.scratch(outputs))), []
        for output, right, control in zip(outputs, rights, controls, strict=True):
            if id(output) in scratch:
                self._spoiled[key_of(output)] = _Spoiled(Span(output), taint, right, is_scratch=True)
            else:
                exacts.append(_narrowed(taint, is_proved(self._watch, output, right, control, change)))
                self._spoiled[key_of(output)] = _Spoiled(Span(output), exacts[-1], right)
        return _joined(exacts)

    def _forget_the_freed(self) -> None:
        if len(self._spoiled) % 16 == 0:
            self._spoiled = {key: each for key, each in self._spoiled.items() if not each.span.freed}


def _narrowed(taint: Taint, only_if: Flag) -> Taint:
    """Never wider, or the noise of a kernel that does not repeat itself would count further on."""
    return Taint(taint.origins, only_if & taint.is_wrong.to(only_if.device))


def _joined(taints: Sequence[Taint]) -> Taint | None:
    if not taints:
        return None
    # One suspicion for each captured tensor, however many ways it came by.
    origins: dict[int, Suspicion] = {id(each.span): each for taint in taints for each in taint.origins}
    return Taint(tuple(origins.values()), values.any_of([taint.is_wrong for taint in taints]))
