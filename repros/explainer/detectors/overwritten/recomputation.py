"""Follow a checkpoint from its forward into its recomputation.

It saves little or nothing, but its recomputation reads the parameters and buffers again. If one was overwritten
meanwhile, whatever is computed from it and then saved may be wrong too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from repros.explainer.detectors.overwritten.entry import Entry, Suspicion, Taint
from repros.explainer.detectors.overwritten.ledger import Ledger
from repros.explainer.runtime.core import Runtime
from repros.explainer.runtime.events import Operation, Save, Saved
from repros.explainer.runtime.graph import history_of, was_made_since
from repros.explainer.runtime.memory import (
    PLAIN,
    Span,
    address_of,
    base_of,
    is_readable,
    key_of,
    parts_of,
    unobserved,
    version_of,
)
from repros.explainer.runtime.sites import Site
from repros.explainer.runtime.values import any_of, differs


class _Spoiled(NamedTuple):
    span: Span  # keeps its key unique
    taint: Taint
    right: Tensor | None  # what the forward had there, if that is known


def _parts(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return [part for each in tensors for part in parts_of(each)]
    return tensors


def _rerun(operation: Operation, swaps: dict[int, Tensor]) -> list[Tensor]:
    """Its outputs with some arguments swapped, or none if it cannot be run again."""
    if not operation.operator.is_pure or not all(map(is_readable, operation.read)):
        return []
    try:
        return operation.again(swaps)
    except (RuntimeError, IndexError):  # the old values no longer fit
        return []


class Recomputation:
    def __init__(self, runtime: Runtime, ledger: Ledger, inputs: Sequence[object]) -> None:
        """A reentrant checkpoint's `inputs` are saved, and so are watched already."""
        self._runtime, self._ledger = runtime, ledger
        # The storages that the forward has made, each with its saves.
        self._own: dict[int, list[Saved]] = {
            key_of(part): [] for each in inputs if isinstance(each, Tensor) for part in parts_of(each)
        }
        self._outputs_saved: list[Saved] = []  # by the operator that is running
        self._captured: dict[object, Entry] = {}  # a parameter by its object, and any other tensor by its place
        self._by_source: dict[int, Entry] = {}  # assigning to `.data` moves a tensor from its place
        self._written: set[int] = set()
        self._spoiled: dict[int, _Spoiled] = {}
        self.is_followed = False

    def in_forward(self, operation: Operation) -> None:
        own = self._own
        if outside := [tensor for tensor in _parts(operation.read) if key_of(tensor) not in own]:
            site = self._runtime.here()
            for tensor in outside:
                self._capture(tensor, site)
        written = set()
        if operation.operator.written:
            written = set(map(key_of, _parts(operation.operator.targets(*operation.call))))
            self._written |= written - own.keys()
            for key in written:
                if saves := own.get(key):
                    self._ledger.to_be_copied.update(saves)
                    own[key] = []
        for key in map(key_of, _parts(operation.outputs)):
            if key not in written:
                own[key] = self._outputs_saved
        self._outputs_saved = []

    def _capture(self, tensor: Tensor, site: Site | None) -> None:
        if (base := base_of(tensor)) is None:
            base = tensor
        if base.requires_grad:
            node = history_of(base)
            # Autocast's cache hands the forward an earlier cast, and the recomputation the weight itself.
            if node and node.name() == "ToCopyBackward0" and hasattr(source := node.next_functions[0][0], "variable"):
                self._capture(source.variable, site)
            if node is None and base.numel() == tensor.numel():  # a transposed weight, say
                tensor = base
        self._ledger.add(saved := Saved(site, -1, "checkpoint"), tensor)
        for entry in self._ledger.entries(saved):
            first = self._captured.setdefault(entry.span.place if entry.span else entry.source, entry)
            self._by_source.setdefault(entry.source, first)

    def will_make_anew(self, save: Save) -> bool:
        """Then this save of the forward needs no entry: backward reads the recomputation's."""
        tensor, saved = save.tensor, save.saved
        if type(tensor) is not Tensor:
            return False
        is_output = not version_of(tensor) and base_of(tensor) is None and was_made_since(tensor, saved.node_number)
        if is_output:
            self._outputs_saved.append(saved)
        if (saves := self._own.get(key_of(tensor))) is not None:
            saves.append(saved)
        return is_output or saves is not None

    def forward_ended(self) -> None:
        self._own, self._outputs_saved = {}, []

    def begin(self) -> bool:
        """Whether this recomputation has to be followed, operator by operator."""
        self.is_followed = any(map(self._may_differ, self._captured.values())) and not self._runtime.is_capturing()
        return self.is_followed

    def _may_differ(self, entry: Entry) -> bool:
        """It has been written to, or the recomputation will write to it as the forward did."""
        span = entry.where() if self._written else None
        return self._ledger.is_suspect(entry) or (span is not None and span.key in self._written)

    def end(self, keeps_graph: bool) -> None:
        self.is_followed = False
        self._spoiled.clear()
        if not keeps_graph:  # or the optimizer's step would have us copy every parameter
            self._captured.clear()
            self._by_source.clear()

    def _origin(self, tensor: Tensor) -> _Spoiled | None:
        """What is known of the memory that `tensor` lies in."""
        if known := self._spoiled.get(key_of(tensor)):
            return known
        for whole in (tensor, base_of(tensor)):
            if whole is None or not is_readable(whole):
                continue
            span = Span(whole)
            entry = self._captured.get(span.place) or self._by_source.get(address_of(whole))
            if not (entry and entry.span and entry.span.place == span.place and self._ledger.is_suspect(entry)):
                continue
            if suspicion := self._ledger.suspicion(entry, whole):
                right = entry.trail.before if entry.trail and not suspicion.shard else None
                return _Spoiled(span, Taint((suspicion,), suspicion.is_wrong), right)
        return None

    def _taint(self, tensor: Tensor) -> tuple[Taint, Tensor | None] | None:
        """With the values that the forward saw in its place."""
        if (origin := self._origin(tensor)) is None:
            return None
        span, taint, right = origin
        if right is not None and (here := Span(tensor)).place != span.place:
            if Span(right).place[1:] != span.place[1:] or here.place[4:] != span.place[4:]:
                return taint, None
            right = right.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return (taint, None) if right is None else (Taint(taint.origins, differs(tensor, right)), right)

    def taint_of(self, tensor: Tensor) -> Taint | None:
        with unobserved():
            return _joined([known[0] for part in parts_of(tensor) if (known := self._taint(part))])

    def in_recomputation(self, operation: Operation) -> None:
        if "empty" in operation.operator.name:  # its values are nobody's
            return
        with unobserved():
            outputs = [each for each in _parts(operation.outputs) if is_readable(each)]
            wrong = {id(t): known for t in _parts(operation.read) if is_readable(t) and (known := self._taint(t))}
            taints = [taint for taint, _ in wrong.values()]
            if operation.operator.written and not operation.operator.is_batch_norm:  # whose output ignores them
                taints += [self._spoiled[key_of(each)].taint for each in outputs if key_of(each) in self._spoiled]
            if (taint := _joined(taints)) is None:
                return
            # Run it on the old values too: ones_like, say, or a lookup of other rows, gives the same either way.
            old = {key: right for key, (_, right) in wrong.items() if right is not None}
            rights = _rerun(operation, old) if len(old) == len(wrong) else []
            for at, output in enumerate(outputs):
                right = rights[at] if len(rights) == len(outputs) else None
                exact = taint if right is None else Taint(taint.origins, differs(output, right))
                self._spoiled[key_of(output)] = _Spoiled(Span(output), exact, right)
            self._forget_the_freed()

    def _forget_the_freed(self) -> None:
        if len(self._spoiled) % 16 == 0:
            self._spoiled = {key: each for key, each in self._spoiled.items() if not each.span.freed}


def _joined(taints: Sequence[Taint]) -> Taint | None:
    if not taints:
        return None
    # One suspicion for each captured tensor, however many ways it came by.
    origins: dict[int, Suspicion] = {id(each.span): each for taint in taints for each in taint.origins}
    return Taint(tuple(origins.values()), any_of([taint.is_wrong for taint in taints]))
