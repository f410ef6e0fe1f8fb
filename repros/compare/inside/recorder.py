"""Record each step's results: the models' outputs, the loss, the gradients, and the weights that it leaves."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from repros.base.places import Place
from repros.compare.inside.backward import Backward
from repros.compare.inside.calls import Calls
from repros.compare.inside.flow import Flow, numbers, readable
from repros.compare.inside.journal import Journal
from repros.compare.inside.sketching import sketch_of
from repros.compare.inside.slots import Slots
from repros.compare.inside.updates import Updates
from repros.compare.recording import SETUP, Entry, Plan
from repros.compare.sketches import Sketch
from repros.watch.api import (
    Watch,
    events,
    in_backward,
    leaves_from,
    parameters_of,
    reference_to,
    tensors_within,
    unobserved,
    unwrapped,
)
from repros.watch.blocks import Block


def _change(before: Sketch, after: Sketch) -> Sketch:
    sums = tuple(map(operator.sub, after.sums, before.sums))
    return replace(after, sums=sums, size=math.hypot(*sums))


class Recorder:
    def __init__(self, block: Block, folder: Path, plan: Plan, seed: int, watch: Watch) -> None:
        self._watch, self._steps, self._seed = watch, block.steps, seed
        self._journal = journal = Journal(watch, folder, plan)
        self._slots, self._flow = Slots(watch), Flow(journal)
        self._calls = Calls(watch, journal, self._flow) if plan.looks else None
        self._updates = Updates(watch, journal, self._flow)
        self._weights: dict[int, Sketch] = {}  # as each slot's step began
        self._backward: Backward | None = None
        self._stepping: events.OptimizerStep | None = None
        self._stepped_at: Place | None = None
        self._ended: int | None = None  # the job's count of steps, as this one began
        self._is_due, self._is_scaled, self._depth = True, False, 0
        watch.on(events.Forward, self._forward)
        watch.on(events.CompiledCall, self._forward)
        watch.on(events.Save, lambda _: self._begin_step())  # with no module
        watch.on(events.Scaled, lambda _: setattr(self, "_is_scaled", True))
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.OptimizerStep, self._step)
        watch.on(events.OptimizerStepped, self._stepped)
        watch.on(events.StepEnd, self._step_end)
        watch.on(events.Closing, self._closing)

    def _result(self, kind: str, name: str, tensor: Tensor, place: Place | None, slot: int | None = None) -> Entry:
        inputs = numbers(self._flow.read_all([tensor])) if self._journal.is_close else ()
        entry = Entry(kind, name, sketch_of(tensor), place, inputs, slot)
        return self._journal.add(entry, None if slot is None else tensor)

    # Weights.

    def _record_weights(self, only_new: bool = False) -> None:
        journal = self._journal
        journal.claim_a_name()
        self._flow.look_again()
        for slot, tensor in self._slots.weights(journal.step):
            before = self._weights.get(slot)
            if before is None or not only_new:
                name = "parameter" if self._slots.all[slot].is_parameter else "buffer"
                entry = self._result("weights", name, tensor, (before and self._stepped_at) or journal.here(), slot)
                entry.change = before and _change(before, entry.sketch)
                self._weights[slot] = sketch_of(tensor) if journal.follows else entry.sketch
        self._flow.look_again()

    def _begin_step(self) -> None:
        """If the last one has ended."""
        if self._is_due and self._journal.can_record and not in_backward() and not self._stepping:
            self._record_weights()
            self._journal.step.is_seeded = torch.initial_seed() != self._seed
            self._journal.end_step()
            self._is_due, self._ended = False, self._steps.ended

    def _step_end(self, _: events.StepEnd) -> None:
        self._is_due |= self._steps.ended != self._ended
        if self._calls and self._is_due:
            self._calls.forget_nodes()

    def _closing(self, closing: events.Closing) -> None:
        if self._journal.step.number != SETUP and self._journal.can_record:
            if self._is_due:
                self._record_weights()
            self._journal.end_step()

    # Forward.

    def _forward(self, call: events.Forward | events.CompiledCall) -> None:
        module = None if call.module is None else unwrapped(call.module)
        with unobserved():
            is_model = module is not None and next(module.parameters(), None) is not None
        is_compiled = isinstance(call, events.CompiledCall)
        if not (is_model or is_compiled) or in_backward() or not self._journal.can_record:
            return
        if module is not None:
            reference_to(module)
        if self._is_due:
            self._begin_step()
        elif module is not None and not self._depth and not self._slots.knows(module):
            self._record_weights(only_new=True)
        self._depth += 1
        name = type(module).__name__ if is_model and self._depth == 1 else None
        self._watch.after_forward(call, partial(self._output, call, name))
        if self._calls and isinstance(call, events.CompiledCall):
            self._calls.compiled(call)

    def _output(self, call: events.Forward | events.CompiledCall, name: str | None) -> None:
        self._depth -= 1
        if name and (outputs := readable(tensors_within(call.output))):
            place = self._journal.here()
            for each in outputs:
                self._result("output", name, each, place and place | {"module": name})

    # Backward, and the update.

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is not None or not self._journal.can_record:
            return
        self._begin_step()
        self._journal.claim_a_name()
        self._journal.step.has_backward = True
        # A scaled loss depends on the scale, and the gradients are compared without it.
        for each in () if self._is_scaled else readable(each for each in start.roots if isinstance(each, Tensor)):
            self._result("loss", "loss", each, self._journal.place(start.site))
        if self._calls and self._journal.is_close:
            self._backward = Backward(self._watch, self._journal, self._flow, self._calls, start)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is not None or not self._journal.can_record:
            return
        if backward := self._backward:
            self._backward = None
            backward.end()
        place = self._journal.place(end.start.site)
        if self._stepping:
            self._gradients(parameters_of(self._stepping.optimizer), place)
            self._updates.begin(self._stepping.optimizer)
        elif not self._steps.has_optimizer and end.error is None:
            self._stepped_at = place
            self._gradients(leaves_from(end.start.roots) if end.start.accumulates else (), place)
            for each in readable(end.gradients):
                self._result("gradient", "grad", each, place)

    def _gradients(self, parameters: Iterable[Tensor], place: Place | None) -> None:
        for slot, parameter in sorted(self._slots.of(parameters, self._journal.step), key=operator.itemgetter(0)):
            gradient = parameter.grad
            with unobserved():
                gradient = gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient
            for each in readable([gradient]):
                self._result("gradient", "gradient", each, place, slot)
        self._flow.look_again()

    def _step(self, step: events.OptimizerStep) -> None:
        if self._stepping or not self._journal.can_record:  # one optimizer may step another
            return
        if step.has_closure:
            self._begin_step()
        self._stepping, self._stepped_at = step, self._journal.here()
        if not step.has_closure:
            if not _unscales(step.optimizer):
                self._gradients(parameters_of(step.optimizer), self._stepped_at)
            self._updates.begin(step.optimizer)
            if self._calls:
                self._calls.is_paused = True

    def _stepped(self, event: events.OptimizerStepped) -> None:
        if self._stepping and self._stepping.optimizer is event.optimizer:
            self._stepping = None
            if self._calls:
                self._calls.is_paused = False
            if _unscales(event.optimizer):
                self._gradients(parameters_of(event.optimizer), self._stepped_at)
            self._updates.end(event.optimizer)


def _unscales(optimizer: Optimizer) -> bool:
    """A fused step takes GradScaler's scale off the gradients itself."""
    return getattr(optimizer, "grad_scale", None) is not None
