"""An optimizer steps parameters that the model has replaced."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from repros.base.text import listed
from repros.explainer.findings import Finding
from repros.explainer.places import place
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Ref,
    Site,
    Watch,
    WeakMap,
    events,
    held_by,
    module_mark,
    named_parameters,
    parameters_in,
    parameters_of,
    reference_to,
)

_MOST_FULL_SEARCHES = 64  # of every live model, for names. A job that keeps thousands must not take quadratic time


@dataclass(frozen=True, kw_only=True)
class NotOptimized(Finding):
    kind = "not-optimized"
    headline = "the optimizer steps parameters that the model has replaced"

    parameters: list[str]


class _Replacement(NamedTuple):
    module: Ref[nn.Module]
    name: str
    site: Site | None


@dataclass
class _Known:
    """Of one optimizer. It keeps its parameters alive, so their ids stay theirs."""

    built: Site | None = None
    names: dict[int, str] = field(default_factory=dict)  # as they were then
    replaced: dict[int, _Replacement] = field(default_factory=dict)
    left_with: dict[int, int] = field(default_factory=dict)  # the id of the gradient that each had then
    looks_left: int = 3  # steps that it may ask to have watched closely
    checked: object = None  # how things stood at the last check
    owners: dict[int, Ref[nn.Module]] = field(default_factory=dict)  # the module that held each then

    def still_holds(self, ids: set[int]) -> bool:
        """Whether each of these that was in a module is still in it."""
        modules = {self.owners[key] for key in ids if key in self.owners}
        held = {id(each) for module in modules for each in _parameters_in(module())}
        return all(key in held for key in ids if key in self.owners)


def _parameters_in(value: object) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return [each for _, each in parameters_in(value)]
    return [value] if isinstance(value, nn.Parameter) else []


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow = watch, watch.follow()
        self._optimizers: WeakMap[Any, _Known] = WeakMap()
        self._names: dict[
            int, tuple[str, Ref[nn.Module]]
        ] = {}  # from the last search: there may be an optimizer for each parameter
        self._searched, self._full_searches = -1, 0
        watch.on(events.OptimizerBuilt, self._built)
        watch.on(events.Registration, self._registration)
        watch.on(events.OptimizerStepped, lambda event: self._check(event.optimizer))
        watch.on(events.Unscaling, lambda event: self._check(event.optimizer))

    def _search(self, since: int) -> None:
        self._searched = module_mark()
        self._names = {key: (each.name, reference_to(each.module)) for key, each in named_parameters(since).items()}

    def _built(self, event: events.OptimizerBuilt) -> None:
        ids = set(map(id, parameters_of(event.optimizer)))
        if not ids <= self._names.keys():
            self._search(self._searched)
        if not ids <= self._names.keys() and self._full_searches < _MOST_FULL_SEARCHES:
            self._full_searches += 1
            self._search(-1)
        known = self._optimizers.put(event.optimizer, _Known(event.site))
        for key in ids & self._names.keys():
            known.names[key], known.owners[key] = self._names[key]

    def _registration(self, event: events.Registration) -> None:
        self._names = {}
        if not self._optimizers or not (old := _parameters_in(held_by(event.module, event.name))):
            return
        gone = set(map(id, old)) - set(map(id, _parameters_in(event.value)))
        replacement = _Replacement(reference_to(event.module), event.name, self._watch.here())
        for optimizer, known in self._optimizers.items():
            for each in parameters_of(optimizer):
                if id(each) in gone:
                    known.replaced[id(each)], known.left_with[id(each)] = replacement, id(each.grad)

    def _check(self, optimizer: Any) -> None:
        known = self._optimizers.get(optimizer) or self._optimizers.put(optimizer, _Known())
        parameters = parameters_of(optimizer)
        idle = {id(each) for each in parameters if each.grad is None and each.requires_grad}
        if (len(idle), len(known.replaced)) == known.checked or not (idle or known.replaced):
            return
        known.checked, is_unused = (len(idle), len(known.replaced)), all(each.grad is None for each in parameters)
        if not (known.replaced or is_unused) and known.still_holds(idle):
            return  # an unused head, say. This spares a search of every model
        self._judge(known, parameters, idle, is_unused)

    def _judge(self, known: _Known, parameters: list[Tensor], idle: set[int], is_unused: bool) -> None:
        now = named_parameters()
        stepped = {id(each) for other in self._optimizers for each in parameters_of(other)}
        left_out = {key: each for key, each in now.items() if key not in stepped and each.parameter.grad is not None}
        # One that has been given a gradient since it was replaced is still being trained, by hand.
        unfed = [
            each for each in parameters if each.grad is None or known.left_with.get(id(each)) in (None, id(each.grad))
        ]
        stale = [id(each) for each in unfed if id(each) in idle or id(each) not in now]
        new: dict[int, Site | None] = {}  # with the line that put it in an old one's place
        for replacement in {known.replaced[key] for key in stale if key in known.replaced}:
            if (module := replacement.module()) is not None:
                successors = map(id, _parameters_in(held_by(module, replacement.name)))
                new |= {key: replacement.site for key in successors if key in left_out}
        if not new and left_out and (is_unused or any(key not in now for key in stale if key in known.names)):
            # Go by the names. Another model of this class may have gradients left over, so see which has run.
            if not self._watch.is_close():
                if known.looks_left:
                    known.checked, known.looks_left = None, known.looks_left - 1
                    self._watch.watch_closely()
                return
            used = {made.parameter for made in self._flow.since()}
            left_out = {key: each for key, each in left_out.items() if key in used}
            lost = {known.names[key] for key in stale if key in known.names and key not in now}
            new = {key: None for key, each in left_out.items() if each.name in lost}
        is_sure = bool(new)
        if not new and is_unused:  # it may hold a copy of the model that trains
            twins = {known.names.get(key) for key in stale}
            is_orphaned = any(id(each) not in now and isinstance(each, nn.Parameter) for each in parameters)
            new = {key: None for key, each in left_out.items() if is_orphaned or each.name in twins}
        if new:
            self._report(known, [each.name for key, each in now.items() if key in new], [*new.values()], is_sure)

    def _report(self, known: _Known, parameters: list[str], sites: list[Site | None], is_sure: bool) -> None:
        replaced = {site[:2]: site for site in sites if site}
        finding = NotOptimized(
            silent=True,
            is_warning=not is_sure,
            at=[
                *(("replaced", place(site)) for site in list(replaced.values())[:3]),
                ("step", place(self._watch.here())),
                ("built", place(known.built)),
            ],
            parameters=parameters,
            cause=f"The gradients go to {listed(parameters)}, which no optimizer holds. This one still holds "
            "the parameters that it was built with, and those are no longer used.",
            advice="Build the optimizer once the model has its final parameters, or give it the new ones with "
            "add_param_group.",
            case="stale-optimizer",
        )
        Reporter(self._watch).report(finding)
