"""In a closer look: an entry for each parameter that an optimizer updates, with the lines that chose how."""

from __future__ import annotations

from torch.optim import Optimizer

from repros.base.places import Place
from repros.compare.inside.calls import in_words
from repros.compare.inside.flow import Flow, numbers, readable
from repros.compare.inside.journal import Journal
from repros.compare.inside.sketching import sketch_of
from repros.compare.recording import Entry
from repros.watch.api import Site, Watch, WeakMap, events, parameters_of


class Updates:
    def __init__(self, watch: Watch, journal: Journal, flow: Flow) -> None:
        self._journal, self._flow = journal, flow
        self._lines: WeakMap[Optimizer, dict[str, Site | None]] = WeakMap()
        self._before: dict[int, list[Entry]] = {}  # by each parameter's id
        watch.on(events.OptimizerBuilt, lambda event: self._note(event.optimizer, "optimizer", event.site))
        watch.on(events.SchedulerBuilt, lambda event: self._note(event.scheduler.optimizer, "scheduler", event.site))
        watch.on(events.SchedulerStepped, lambda event: self._note(event.scheduler.optimizer, "rate set", event.site))

    def _note(self, optimizer: Optimizer, role: str, site: Site | None) -> None:
        self._lines.put(optimizer, (self._lines.get(optimizer) or {}) | {role: site})

    def begin(self, optimizer: Optimizer) -> None:
        """Once the gradients are there."""
        if self._journal.is_close:
            trained = [each for each in parameters_of(optimizer) if each.grad is not None]
            self._before = {id(each): self._flow.read_all([each, each.grad]) for each in trained}

    def end(self, optimizer: Optimizer) -> None:
        before, self._before = self._before, {}
        if not before:
            return
        places = {role: self._journal.place(site) for role, site in (self._lines.get(optimizer) or {}).items()}
        related: tuple[Place, ...] = tuple({"role": role, **place} for role, place in places.items() if place)
        place = self._journal.here(f"{type(optimizer).__name__}.step")
        for group in optimizer.param_groups:
            arguments = in_words((), group)
            for each in group["params"]:
                for part in readable([each]) if id(each) in before else ():
                    entry = Entry("update", "step", sketch_of(part), place, numbers(before[id(each)]), related=related)
                    entry.arguments, entry.has_weights = arguments, True
                    self._flow.written(part, self._journal.add(entry))
