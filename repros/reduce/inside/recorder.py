"""Record what a job does round its calls, and write it all to a file as the watch ends."""

from __future__ import annotations

import inspect
import os
import pickle
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from repros.reduce.inside.calls import Calls
from repros.reduce.inside.finishing import finished
from repros.reduce.inside.log import Log
from repros.reduce.inside.tensors import Seen, is_usable
from repros.reduce.program import Statement, atoms
from repros.watch.api import Site, Watch, events, is_in_a_worker, own_tensors, parameters_of, tensors_within, unwrapped


class Recorder:
    def __init__(self, folder: Path, watch: Watch) -> None:
        self._folder, self._log = folder, (log := Log(watch))
        self._calls, self._has_compiled = Calls(watch, log, self._raised_in_a_worker), False
        self._backward: int | None = None
        watch.on(events.CompiledCall, lambda _: setattr(self, "_has_compiled", True))
        watch.on(events.CheckpointStart, self._checkpoint)
        watch.on(events.CheckpointEnd, lambda end: end.recomputing or log.regions.leave(id(end.checkpoint)))
        watch.on(events.DdpForward, self._ddp)
        watch.on(events.DdpForwardEnd, lambda end: log.regions.leave(id(end.ddp)))
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.OptimizerStep, self._step)
        watch.on(events.OptimizerStepped, self._stepped)
        watch.on(events.Closing, self._closing)

    def _seen(self, values: Iterable[object]) -> tuple[Seen, ...]:
        return tuple(self._log.tensors.of(each) for each in values if isinstance(each, Tensor) and is_usable(each))

    def _checkpoint(self, start: events.CheckpointStart) -> None:
        if not start.recomputing and self._log.is_on:
            tucked = [self._seen(tensors_within(each)) for each in start.arguments if not isinstance(each, Tensor)]
            args, checkpoint = (*self._seen(start.arguments), *filter(None, tucked)), start.checkpoint
            opener = Statement(0, "checkpoint", "", args, {"use_reentrant": checkpoint.reentrant})
            self._log.regions.enter(self._log.add(opener, checkpoint.site), id(checkpoint))

    def _ddp(self, forward: events.DdpForward) -> None:
        log, ddp = self._log, forward.ddp
        log.blame(log.regions.leave(id(ddp)), forward.error)  # a forward that has raised has no end
        if forward.error or not log.is_on:
            return
        owner = "Model" if hasattr(torch.nn, name := type(unwrapped(ddp)).__name__) else name
        held = self._seen(each for module in ddp.module.modules() for _, each in own_tensors(module))
        for each in (each for each in held if each.facts.owner != owner):
            each.update(owner=owner)
            log.tensors.used(each)
        options = {name: True for name in ("find_unused_parameters", "static_graph") if getattr(ddp, name)}
        buffers, parameters = (tuple(each for each in held if each.facts.is_parameter == own) for own in (False, True))
        log.regions.enter(log.add(Statement(0, "ddp", owner, parameters, options, writes=buffers)), id(ddp))

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None and self._log.is_on:
            options = {"retain_graph": True} if start.keeps_graph else {}
            self._backward = self._log.add(Statement(0, "backward", "", self._seen(start.roots), options), start.site)

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is None:
            self._log.blame(self._backward, end.error)
            self._backward = None

    def _step(self, step: events.OptimizerStep) -> None:
        """Any other optimizer is recorded call by call."""
        kind = type(optimizer := step.optimizer)
        self._log.optimizer = kind.__name__
        if self._log.is_on and not step.has_closure and getattr(torch.optim, kind.__name__, None) is kind:
            trained = self._seen(each for each in parameters_of(optimizer) if each.grad is not None)
            accepted = inspect.signature(kind).parameters.keys() & optimizer.defaults.keys()
            group = {name: value for name, value in optimizer.param_groups[0].items() if name in accepted}
            settings = {name: value for name, value in group.items() if not any(map(torch.is_tensor, atoms(value)))}
            options = self._log.options(kind, settings)
            self._log.add(Statement(0, "step", f"torch.optim.{kind.__name__}", trained, options, writes=trained))
            self._log.hide(optimizer)

    def _stepped(self, stepped: events.OptimizerStepped) -> None:
        """The last sound weights are those that an overflow comes from."""
        self._log.reveal(stepped.optimizer)
        self._log.optimizer = ""
        for each in parameters_of(stepped.optimizer) if self._log.is_on else ():
            if each.grad is not None and (seen := self._log.tensors.known(each)):
                seen.measure(each, only_if_finite=True)

    def _raised_in_a_worker(self, number: int) -> None:
        """A loader's worker ends without notice."""
        self._write([self._log.entries[number]])

    def _closing(self, _: events.Closing) -> None:
        if self._log.entries and not is_in_a_worker():
            self._log.hide(self)
            self._write(list(self._log.entries.values()))

    def _write(self, entries: list[tuple[Statement, Site | None]]) -> None:
        recording = finished(entries, self._log.tensors, self._has_compiled)
        (unfinished := self._folder / str(os.getpid())).write_bytes(pickle.dumps(recording, 4))
        unfinished.rename(unfinished.with_suffix(".recording"))
