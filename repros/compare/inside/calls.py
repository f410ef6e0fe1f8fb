"""In a closer look: an entry for each tensor that a call of torch's, or compiled code, makes or writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from repros.base.places import Place
from repros.compare.inside.flow import Flow, numbers, readable
from repros.compare.inside.journal import Journal
from repros.compare.inside.sketching import sketch_of
from repros.compare.recording import COMPILED, SETUP, Entry
from repros.watch.api import (
    Watch,
    WeakMap,
    definition,
    events,
    key_of,
    next_node_number,
    parameters_in,
    tensors_in,
    tensors_within,
    version_if_any,
)

_NO_VALUES = frozenset(
    [
        "__hash__",
        "__len__",
        "__repr__",
        "__format__",
        "backward",
        "grad",
        "data_ptr",
        "dim",
        "element_size",
        "is_complex",
        "is_contiguous",
        "item",
        "numel",
        "is_floating_point",
        "ndimension",
        "nelement",
        "register_hook",
        "requires_grad_",
        "retain_grad",
        "size",
        "stride",
        "untyped_storage",
    ]
)
_ALLOCATES = re.compile(r"(new_)?empty(_like|_strided)?")
_TAKES_A_SHAPE = re.compile(r"new_\w+|\w+_like")  # from its first argument, and no values


@dataclass(slots=True)
class Made:
    """What backward needs to know of the call that made a node."""

    name: str
    place: Place | None
    inputs: Sequence[Entry]
    arguments: tuple[str, ...]
    is_opaque: bool
    outputs: list[Entry] = field(default_factory=list)


def in_words(args: Iterable[object], kwargs: dict[str, object]) -> tuple[str, ...]:
    """Those that are plain values."""

    def is_plain(value: object) -> bool:
        if type(value) in (tuple, list):
            return 0 < len(value) <= 4 and all(map(is_plain, value))  # type: ignore[arg-type, call-overload]
        return type(value) in (bool, int, float, slice, torch.dtype) or (type(value) is str and len(value) < 20)

    named = [*(("", each) for each in args), *((f"{name}=", each) for name, each in kwargs.items())]
    return tuple(f"{name}{each!r}" for name, each in named if is_plain(each) and _has_no_tensor(each))


def _has_no_tensor(value: object) -> bool:
    """To print one would be a call of its own."""
    return not isinstance(value, slice) or not tensors_in([value.start, value.stop, value.step])


def _is_collective(function: object) -> bool:
    """Its tensors may be on their way when it returns."""
    module = str(getattr(function, "__module__", ""))
    return module.startswith("torch.distributed") or "c10d" in module


class Calls:
    def __init__(self, watch: Watch, journal: Journal, flow: Flow) -> None:
        self._watch, self._journal, self._flow = watch, journal, flow
        self.by_node: dict[int, Made] = {}
        self.first_after: dict[int, Made] = {}  # by the number of the node before: it is in that Function's forward
        self.is_paused, self.has_ddp, self._last_step_began = False, False, 0
        watch.on(events.DdpForward, lambda _: setattr(self, "has_ddp", True))
        watch.on(events.TorchCall, self._call)
        watch.on(events.Collective, self._collective)
        watch.on(events.BatchLoaded, self._batch)
        watch.on(events.EpochStart, self._epoch)
        self._datasets: WeakMap[object, tuple[Place, ...]] = WeakMap()  # by a loader's iterator

    def forget_nodes(self) -> None:
        """A graph may serve two steps, as a GAN's does, but hardly more."""
        recent = self._last_step_began
        self.by_node = {number: each for number, each in self.by_node.items() if number >= recent}
        self.first_after = {number: each for number, each in self.first_after.items() if number >= recent}
        self._last_step_began = next_node_number()

    def _call(self, call: events.TorchCall) -> None:
        has_values = not (call.access or call.name in _NO_VALUES or _is_collective(call.function))
        if not has_values or self.is_paused or not self._journal.is_close:
            return
        name = call.name[2:-2] if call.name.endswith("__") else call.name
        given = readable(tensors_in([*call.args, *call.kwargs.values()]))
        inputs = self._flow.read_all(given[bool(_TAKES_A_SHAPE.fullmatch(name)) :])
        arguments = in_words(call.args, call.kwargs)
        made = Made(name, self._journal.here(name), inputs, arguments, bool(self._watch.checkpoints))
        self.first_after.setdefault(call.first_node - 1, made)
        self._watch.after_call(call, partial(self._returned, call, made, given, list(map(version_if_any, given))))

    def _returned(self, call: events.TorchCall, made: Made, given: list[Tensor], versions: list[int | None]) -> None:
        if call.error:
            return
        self.by_node |= dict.fromkeys(range(call.first_node, next_node_number()), made)
        written = [each for each, version in zip(given, versions, strict=True) if version_if_any(each) != version]
        if re.fullmatch("(batch|instance)_norm", made.name):  # their running statistics have no version
            written += [each for each in given[1:] if not isinstance(each, torch.nn.Parameter)]
        elif given and versions[0] is None and (made.name.endswith("_") or re.match("__(setitem|i[asmt])", call.name)):
            written = given[:1]
        keys = set(map(key_of, given))
        for each in readable(tensors_within(call.result)):
            if _ALLOCATES.fullmatch(made.name):
                self._flow.made(each, None)
            elif not any(each is other for other in given) and (made.inputs or key_of(each) not in keys):
                self._flow.made(each, self._add(made, each, is_new=key_of(each) not in keys))
        for each in written:
            self._flow.written(each, self._add(made, each, is_new=True))

    def _add(self, made: Made, tensor: Tensor, is_new: bool) -> Entry:
        entry = Entry("call", made.name, sketch_of(tensor, may_be_masked=True), made.place, numbers(made.inputs))
        entry.arguments, entry.is_opaque = made.arguments, made.name == COMPILED
        entry.has_weights = entry.is_opaque or tensor.requires_grad or any(each.has_weights for each in made.inputs)
        is_in_a_model = entry.is_opaque or (entry.has_weights and "module" in (made.place or ()))
        entry.is_in_forward = is_in_a_model or (tensor.requires_grad and torch.is_grad_enabled())
        made.outputs.append(entry)
        return self._journal.add(entry, tensor if is_new and self._journal.step.number != SETUP else None)

    def compiled(self, call: events.CompiledCall) -> None:
        if not self._journal.is_close:
            return
        weights = [each for _, each in parameters_in(call.module)] if call.module else []
        given, place = list(tensors_within(call.inputs)), self._journal.here(COMPILED)
        place = place | {"module": type(call.module).__name__} if place and call.module else place
        made = Made(COMPILED, place, self._flow.read_all([*given, *weights]), (), is_opaque=True)

        def returned() -> None:
            self.by_node |= dict.fromkeys(range(call.first_node, next_node_number()), made)
            self._flow.look_again()
            keys = set(map(key_of, [*given, *weights]))
            for each in readable(tensors_within(call.output)):
                self._flow.made(each, self._add(made, each, is_new=key_of(each) not in keys))

        self._watch.after_forward(call, returned)

    def _collective(self, collective: events.Collective) -> None:
        if self._journal.is_close:
            for each in readable(collective.tensors):
                how = Entry("collective", collective.name, sketch_of(each), self._journal.here(collective.name))
                self._flow.will_be_written(each, replace(how, arguments=tuple(filter(None, [collective.reduction]))))

    def _epoch(self, event: events.EpochStart) -> None:
        dataset = event.loader.dataset
        while isinstance(dataset, torch.utils.data.Subset):
            dataset = dataset.dataset
        method = getattr(type(dataset), "__iter__" if event.epoch.is_stream else "__getitem__", None)
        place = self._journal.place(definition(method, None)) if method else None
        self._datasets.put(event.iterator, ({"role": "dataset", **place},) if place else ())

    def _batch(self, event: events.BatchLoaded) -> None:
        """What a dataset does in NumPy, or in a worker, is not seen. So its own code is the place to look."""
        if self._journal.is_close:
            for entry in self._flow.read_all(tensors_within(event.batch)):
                entry.related = self._datasets.get(event.iterator) or ()
