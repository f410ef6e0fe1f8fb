"""A statement for each call that makes or writes a tensor from others, or raises."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from repros.reduce.inside import definitions, spelling
from repros.reduce.inside.log import Log
from repros.reduce.inside.tensors import Seen, Unwritable, is_usable
from repros.reduce.program import EXITS, Statement
from repros.watch.api import Watch, events, is_in_a_worker, tensors_in, version_if_any

_Call = events.TorchCall | events.FunctionCall
_WRITES = re.compile(r"[a-z_]*[a-z]_|__(setitem|i(add|sub|mul|truediv|div|pow|and|or))__|all_reduce|broadcast")
_NO_VALUES = re.compile(r"new_(zeros|ones|full|empty|tensor)|\w+_like|register_\w+|__(deepcopy|reduce_ex)__")


class Calls:
    def __init__(self, watch: Watch, log: Log, on_error_in_a_worker: Callable[[int], object]) -> None:
        self._on_error_in_a_worker = on_error_in_a_worker
        self._watch, self._log, self._tensors = watch, log, log.tensors
        watch.on(events.TorchCall, self._call)
        watch.on(events.FunctionCall, self._function)

    def _draft(self, call: events.TorchCall) -> Statement:
        form, name = (call.access, call.name) if call.access else spelling.form_and_name(call.function)
        args, kwargs = self._log.plain(tuple(call.args)), self._log.options(call.function, call.kwargs)
        spelling.name_after_parameters(call.function, args, kwargs)
        return Statement(0, form, name, args, kwargs)

    def _call(self, call: events.TorchCall) -> None:
        if call.name == "backward":  # it has events of its own
            return
        if self._log.is_on:
            with contextlib.suppress(Unwritable):
                self._await(call, self._draft(call))
        elif self._log.optimizer or is_in_a_worker():
            self._watch.after_call(call, partial(self._if_it_has_raised, call))

    def _if_it_has_raised(self, call: events.TorchCall) -> None:
        with contextlib.suppress(Unwritable):
            if call.error is not None and self._watch.can_use_tensors():
                number = self._raised(self._draft(call), call.error)
                if is_in_a_worker():
                    self._on_error_in_a_worker(number)

    def _raised(self, draft: Statement, error: BaseException) -> int:
        would_write = draft.inputs[: bool(_WRITES.fullmatch(draft.function.rpartition(".")[2]))]
        self._log.blame(number := self._log.add(replace(draft, writes=tuple(would_write))), error)
        return number

    def _function(self, call: events.FunctionCall) -> None:
        """If its source cannot be had, the calls of its forward stand in for it."""
        with contextlib.suppress(Unwritable):
            if self._log.is_on:
                name, source = f"{call.function.__name__}.apply", definitions.source_of(call.function)
                self._await(call, Statement(0, "function", name, self._log.plain(tuple(call.args)), definition=source))
                self._log.hide(call)

    def _await(self, call: _Call, draft: Statement) -> None:
        given = tensors_in([*call.args, *call.kwargs.values()])
        self._watch.after_call(call, partial(self._returned, call, draft, given, list(map(version_if_any, given))))

    def _returned(self, call: _Call, draft: Statement, given: list[Tensor], versions: list[int | None]) -> None:
        self._log.reveal(call)
        name, inputs = draft.function.rpartition(".")[2], [each for each in draft.inputs if isinstance(each, Seen)]
        if call.error is not None:
            self._raised(draft, call.error)
        if call.error is not None or not inputs or _NO_VALUES.fullmatch(name):
            return
        written = [each for each, version in zip(given, versions, strict=True) if version_if_any(each) != version]
        written = written or given[: draft.form == "assignment" or bool(_WRITES.fullmatch(name))]
        if written and self._only_sets_up(draft, inputs, written):
            return
        outputs = self._outputs(call.result, given, any(each.facts.requires_grad for each in inputs))
        if written or outputs or (name in EXITS and inputs[0].facts.requires_grad):
            keys = {each.span.key for each in outputs if each}
            base = next((each for each in inputs if each.span.key in keys), None)
            for each in inputs if base is None else ():
                self._tensors.used(each)
            writes = self._written(written) if draft.form != "assignment" else ()
            facts = {"outputs": outputs, "base": base, "writes": writes or tuple(inputs[: bool(written)])}
            self._log.add(replace(draft, is_unpacked=isinstance(call.result, tuple | list), **facts))  # type: ignore[arg-type]

    def _outputs(self, result: Any, given: Sequence[Tensor], has_history: bool) -> tuple[Seen | None, ...]:
        self._log.regions.follow()
        is_late = has_history and self._log.regions.will_have_gradients and not torch.is_grad_enabled()

        def seen(each: object) -> Seen | None:
            if not (isinstance(each, Tensor) and is_usable(each)) or any(each is own for own in given):
                return None
            return self._tensors.add(each, each.requires_grad or (is_late and each.is_floating_point()))

        outputs = tuple(map(seen, result if isinstance(result, tuple | list) else [result]))
        return outputs if any(outputs) else ()

    def _only_sets_up(self, draft: Statement, inputs: Sequence[Seen], written: Sequence[Tensor]) -> bool:
        """Whether it only gives a leaf its values, its dtype or its flag, which the script does in its own way."""
        first, target = inputs[0], written[0]
        if draft.function.startswith("requires_grad") and first.is_leaf:
            first.update(requires_grad=target.requires_grad)
            return True
        is_converted = (target.dtype, target.device.type) != (first.span.dtype, first.facts.device)
        has_history = torch.is_grad_enabled() and any(each.facts.requires_grad for each in inputs[1:])
        is_fresh = all(map(self._tensors.is_fresh, inputs)) and not has_history
        if only_sets_up := is_fresh or (is_converted and draft.form == "assignment"):
            self._tensors.forget(first)
        return only_sets_up

    def _written(self, written: Sequence[Tensor]) -> tuple[Seen, ...]:
        known = [(seen, each) for each in written if (seen := self._tensors.known(each))]
        for seen, each in known:
            seen.measure(each)
        return tuple(seen for seen, _ in known)
