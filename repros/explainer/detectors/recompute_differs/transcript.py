"""What one run of a checkpoint did, and where two runs part."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repros.base.text import listed
from repros.watch.api import (
    Site,
    Watch,
    events,
    is_traced,
    key_of,
    named_parameters,
    parts_in,
    tensors_in,
    unobserved,
    values,
    whole_of,
)

Samples = list[Tensor]
_CAST = "aten._to_copy.default"  # autocast's cache spares a run some of them


class Line(NamedTuple):
    """One operator."""

    op: str
    site: Site | None
    shapes: list[tuple[int, ...]]  # of what it read
    options: list[object]
    parameters: list[int]
    outside: list[int]  # the storages of the other tensors that the run did not make
    is_random: bool
    outputs: Samples
    saves: list[Samples]


class Difference(NamedTuple):
    site: Site | None
    op: str
    account: str
    is_random: bool = False
    shows_at: Site | None = None  # the first result that differs
    is_cached: bool = False  # the values may be the same, and it is their history that differs
    is_doubtful: bool = False


def shapes_read(operation: events.Operation) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in operation.read if not each.is_nested]


def samples_of(tensors: Sequence[Tensor]) -> Samples:
    with unobserved():
        return [values.sample(each) for each in parts_in(tensors) if values.can_sample(each)]


def apart(ours: Samples, theirs: Samples, tolerance: float) -> list[Tensor]:
    with unobserved():
        return [values.apart(one, other, tolerance) for one, other in zip(ours, theirs, strict=False)]


def _options(call: tuple[Sequence[Any], dict[str, Any]]) -> list[object]:
    return [each for each in (*call[0], *call[1].values()) if isinstance(each, bool | int | float | str | torch.dtype)]


def _overwritten(operation: events.Operation) -> list[Tensor]:
    """What it wrote without reading it."""
    return operation.operator.unread(*operation.call) if operation.targets else []


class Transcript:
    def __init__(self, watch: Watch, inputs: Sequence[object], is_under_hooks: bool) -> None:
        self._watch, self._flow = watch, watch.follow()
        self.lines: list[Line] = []
        self.results: list[Samples] = []  # what backward will use: each save, or a reentrant checkpoint's outputs
        self.trained: set[int] = set()
        self.tolerance = values.LEAST_ROUNDING
        self.is_cut_short = False  # it raised, or had all its saves: what it then left out is no difference
        self._own = set(map(key_of, parts_in(tensors_in(inputs))))
        # Under the user's hooks: each tensor that it did not make, but for parameters.
        self.given: dict[int, Samples] | None = {} if is_under_hooks else None
        self._made: set[int] = set()
        self._scratch: set[int] = set()  # storages that may hold no values
        self._saves: list[Samples] = []  # by the operator that is running
        self._doubtful: list[tuple[int, Samples]] = []  # those that may prove to be scratch, each with its storage

    def add_result(self, tensor: Tensor | None, may_be_scratch: bool = True) -> None:
        """None keeps the place of one that is not to be compared."""
        samples = [] if tensor is None or not self._watch.can_use_tensors() else samples_of([tensor])
        self.results.append(samples)
        if tensor is not None and may_be_scratch and not tensor.requires_grad:
            self._doubtful += [(key_of(part), samples) for part in parts_in([tensor])]
        if self._watch.is_in_operation():
            self._saves.append(samples)
        else:
            self._drop_scratch(())

    def _drop_scratch(self, used: Collection[int]) -> None:
        """An operator saves its outputs before it returns them, so only afterwards is it known which these are."""
        for key, samples in self._doubtful:
            if key in self._scratch and key not in used:
                samples.clear()
        self._doubtful.clear()

    def _follow_scratch(self, operation: events.Operation) -> None:
        filled = [each for each in _overwritten(operation) if each.numel() == whole_of(each).numel()]
        self._scratch -= set(map(key_of, parts_in([*filled, *operation.outputs[len(operation.targets) :]])))
        self._scratch.update(map(key_of, parts_in(operation.scratch(operation.outputs))))
        is_built_in = operation.operator.name.startswith("aten.")  # which reads all that it is given
        self._drop_scratch(set(map(key_of, parts_in(operation.read))) if is_built_in else ())

    def _has_values(self, operation: events.Operation, result: Tensor) -> bool:
        return key_of(result) not in self._scratch or bool(_overwritten(operation))

    def add(self, operation: events.Operation) -> None:
        operator = operation.operator
        self._follow_scratch(operation)
        saves, self._saves = self._saves, []
        # A compiler traces on tensors with no values, and makes another graph for a run without gradients.
        is_compilers = any(map(is_traced, [*operation.read, *operation.outputs])) or not self._watch.can_use_tensors()
        self._own.update(map(key_of, operation.outputs[0 if is_compilers else len(operation.targets) :]))
        if operator.is_collective or is_compilers:
            return
        wholes = list(map(whole_of, operation.read))
        ids = list(map(self._flow.parameter_ids.of, wholes))
        self.trained.update(key for key, each in zip(ids, wholes, strict=True) if key and each.requires_grad)
        keys = [key_of(each) for key, each in zip(ids, wholes, strict=True) if not key]
        if self.given is not None:
            for key, each in zip(ids, operation.read, strict=True):
                if not key and key_of(each) not in self._made and key_of(each) not in self.given:
                    self.given[key_of(each)] = samples_of([each])
            self._made.update(map(key_of, operation.outputs))
        results = operation.outputs[len(operation.targets) :] if operator.is_batch_norm else operation.outputs
        line = Line(
            operator.name,
            self._watch.here(),
            shapes_read(operation),
            _options(operation.call),
            list(filter(None, ids)),
            [key for key in keys if key not in self._own],
            operator.is_random,
            samples_of([each for each in results[:1] if self._has_values(operation, each)]),
            saves,
        )
        self.lines.append(line)
        self.tolerance = max([self.tolerance, *map(values.rounding_of, operation.outputs)])


def _named(ids: Sequence[int]) -> str:
    known = named_parameters()
    return listed([known[key].name if key in known else "an unnamed parameter" for key in ids])


def _told_by_arguments(was: Line, now: Line) -> str | None:
    if was.parameters and now.parameters and was.parameters != now.parameters:
        return f"read {_named(was.parameters)} in the forward, and {_named(now.parameters)} in the recomputation"
    if was.shapes != now.shapes:
        return f"read tensors of shapes {was.shapes} in the forward, and {now.shapes} in the recomputation"
    if repr(was.options) != repr(now.options):
        return f"was given {was.options} in the forward, and {now.options} in the recomputation"
    return None


def _told_by_values(was: Line, now: Line) -> str | None:
    if now.is_random:
        return "drew other random numbers in the recomputation"
    if was.outside != now.outside:
        return "read another tensor from outside in the recomputation, with other values"
    return None


def _parted(was: Line, now: Line, tolerance: float) -> list[Tensor]:
    """A recomputation stops its last operator at the last save, so that one has only its saves to show."""
    pairs = [(was.outputs, now.outputs)] if now.outputs else zip(was.saves, now.saves, strict=False)
    return [flag for ours, theirs in pairs for flag in apart(ours, theirs, tolerance)]


def _unmatched(was: Sequence[Line], now: Sequence[Line]) -> Difference | None:
    was, now = ([line for line in lines if line.op != _CAST] for lines in (was, now))
    if was and now:
        return Difference(was[0].site, was[0].op, f"ran in the forward, where the recomputation ran {now[0].op}")
    if was or now:
        line = (was or now)[0]
        return Difference(line.site, line.op, f"ran only in the {'forward' if was else 'recomputation'}")
    return None


def were_given_the_same(forward: Transcript, again: Transcript) -> bool:
    """The user's hooks may store the inputs with less precision, on purpose. This reads the device."""
    pairs = zip((forward.given or {}).values(), (again.given or {}).values(), strict=False)
    with unobserved():
        return not any(map(any, values.read([flag for ours, theirs in pairs for flag in apart(ours, theirs, 0)])))


def first_difference(forward: Transcript, again: Transcript) -> Difference | None:
    """None if the same operators on the same tensors gave other values: that is rounding, or a write from outside.

    Two runs may differ harmlessly, as when the first fills a cache. So this is the last change ahead of the first
    result that differs. It reads the device, and is for after a symptom.
    """
    ours, theirs = ([(line.op, line.site and line.site[:2]) for line in each.lines] for each in (forward, again))
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    suspect = None
    for tag, start, stop, start_again, stop_again in blocks:
        was, now = forward.lines[start:stop], again.lines[start_again:stop_again]
        if tag != "equal":
            is_early_stop = not now and stop == len(forward.lines) and (again.is_cut_short or suspect is not None)
            suspect = suspect if is_early_stop else _unmatched(was, now) or suspect
            continue
        pairs = list(zip(was, now, strict=True))
        flags = [_parted(one, other, forward.tolerance) for one, other in pairs]
        with unobserved():
            numbers = iter(values.read([flag for each in flags for flag in each]))
        for (one, other), own in zip(pairs, flags, strict=True):
            has_parted = sum(next(numbers)[0] for _ in own) > 0
            account = _told_by_arguments(one, other)
            if has_parted and not account and (other.is_random or not suspect):
                account = _told_by_values(one, other)
            is_after_a_branch = suspect is not None and one.shapes != other.shapes
            if account and not is_after_a_branch:
                suspect = Difference(other.site, other.op, account, other.is_random)
            if has_parted or (account and not other.outputs):
                return suspect and suspect._replace(shows_at=other.site)
    return suspect
