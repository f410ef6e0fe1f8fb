"""Keep the table of one block.

A model may be freed at any time, so what its rows need is taken while it trains. Modes and gradients are taken in every
backward pass. A *look* also samples the weights, and finds new models and their optimizers.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from repros.explainer.reporter import current_rank
from repros.explainer.table.joined import Json
from repros.explainer.table.weights import Held, Weight
from repros.explainer.watching import ExplainedBlock
from repros.watch.api import (
    Ref,
    Site,
    Watch,
    WeakMap,
    events,
    in_backward,
    line_that_builds,
    model_trees,
    module_mark,
    own_parameters,
    parameters_of,
    place,
    reference_to,
    unobserved,
)

_SAMPLES, _SAMPLES_A_STEP = 40_000, 4  # so a small model is looked at after every step
_GROWTH = 1.1  # and any model whenever the job has grown by this factor
_MOST_FREED = 16


@dataclass(eq=False)
class _Module:
    reference: Ref[nn.Module]
    kind: str
    built: Site | None = None
    weights: dict[str, Weight] = field(default_factory=dict)
    # Backward passes by mode: after a call of it that made a graph, after one that made none, and all of them.
    passes: tuple[Counter[str], ...] = field(default_factory=lambda: (Counter(), Counter(), Counter()))
    last_mode: str = ""
    is_new: bool = False  # it was built under this block
    was_called: bool = False

    def parameters(self) -> Iterator[tuple[Weight, Tensor]]:
        if (module := self.reference()) is not None:
            for name, parameter in own_parameters(module):
                yield self.weights.get(name) or self.weights.setdefault(name, Weight()), parameter


@dataclass(eq=False)
class _Model:
    first_step: int
    last_step: int = 0
    modules: list[tuple[str, _Module]] = field(default_factory=list)
    steps: Counter[Held] = field(default_factory=Counter)  # of its optimizers

    @property
    def is_freed(self) -> bool:
        return self.modules[0][1].reference() is None

    @property
    def is_used(self) -> bool:
        """A copy that is only kept, as the best so far, is not."""
        weights = (weight for _, each in self.modules for weight in each.weights.values())
        is_live = any(each.had_gradient or each.has_changed for each in weights)
        return is_live or bool(self.steps) or any(each.was_called for _, each in self.modules)


@dataclass
class _Optimizer:
    held: Held
    models: list[_Model] = field(default_factory=list)  # whose weights it held at the latest look


def _mode(module: nn.Module) -> str:
    return "train" if module.training else "eval"


def _row(name: str, module: _Module, weights: list[Weight], holders: list[Held]) -> Json:
    """As `joined` takes it."""
    measured = [each.squares for each in weights if each.squares]
    return {
        "name": name,
        "class": module.kind,
        "passes": dict(next(filter(None, module.passes), {})),
        "last_mode": module.last_mode,
        "parameters": sum(each.size for each in weights),
        "frozen": _summed_up([each.frozen for each in weights]),
        "optimizers": [at for at, held in enumerate(holders) if any(held in each.holders for each in weights)],
        "in_no_optimizer": sum(each.size for each in weights if not each.holders),
        "gradients": _summed_up([each.gradients for each in weights]),
        "changed": any(each.has_changed for each in weights),
        "squares": [sum(each) for each in zip(*measured, strict=True)],
    }


def _summed_up(answers: list[str]) -> str | None:
    return "partly" if len(set(answers)) > 1 else next(iter(answers), None)


def _described(model: _Model) -> Json:
    inside: dict[str, dict[int, Weight]] = {name: {} for name, _ in model.modules}
    for name, module in model.modules:
        for parent in {"", name, *(name[:at] for at, letter in enumerate(name) if letter == ".")} & inside.keys():
            inside[parent] |= {each.key: each for each in module.weights.values() if each.key}
    root, holders = model.modules[0][1], list(model.steps)
    return {
        "class": root.kind,
        "built": place(root.built and Site(*root.built[:2])),
        "first_step": model.first_step,
        "last_step": model.last_step,
        "optimizers": [
            {"class": held.kind, "built": place(held.line and Site(*held.line)), "steps": steps}
            for held, steps in model.steps.items()
        ],
        "modules": [_row(name, module, list(inside[name].values()), holders) for name, module in model.modules],
    }


class Recorder:
    def __init__(self, block: ExplainedBlock, watch: Watch) -> None:
        self._block, self._watch = block, watch
        self._modules: WeakMap[nn.Module, _Module] = WeakMap()
        self._optimizers: WeakMap[Any, _Optimizer] = WeakMap()
        self._models: dict[_Module, _Model] = {}  # by their outermost modules
        self._called: dict[tuple[_Module, bool], str] = {}  # the latest mode since backward, with a graph or not
        self._weights: dict[int, list[Weight]] = {}  # by their parameters' ids at the latest look
        self._stepped_inside: set[tuple[_Model, Held]] = set()  # this backward
        self._mark, self._has_news, self._has_stepped = -1, True, False
        self._samples = self._looked_in = self._left_out = self._rank = 0
        self._pid, self._began = os.getpid(), time.monotonic_ns()
        handlers: dict[type, Callable[[Any], object]] = {
            events.Registration: self._registration,
            events.ModuleCopied: self._copied,
            events.ModuleCalled: self._module_called,
            events.OptimizerBuilt: lambda event: self._optimizer(event.optimizer, event.site),
            events.BackwardEnd: self._backward_end,
            events.OptimizerStep: self._stepping,
            events.OptimizerStepped: self._stepped,
            events.StepEnd: self._step_end,
            events.Closing: self._closing,
        }
        block.on_close += [watch.during(kind, handler) for kind, handler in handlers.items()]

    def _module(self, module: nn.Module) -> _Module:
        if (own := self._modules.get(module)) is None:
            own = self._modules.put(module, _Module(reference_to(module), type(module).__name__))
        return own

    def _registration(self, event: events.Registration) -> None:
        if not (own := self._module(event.module)).is_new:
            own.is_new, own.built = True, line_that_builds(event.module)
        self._has_news |= isinstance(event.value, nn.Parameter)

    def _copied(self, event: events.ModuleCopied) -> None:
        own, self._has_news = self._module(event.module), True
        own.is_new, own.built = True, self._watch.here()

    def _module_called(self, event: events.ModuleCalled) -> None:
        own = self._module(event.module)
        self._has_news |= not (own.was_called or own.is_new) and bool(own_parameters(event.module))
        own.was_called, self._called[own, torch.is_grad_enabled()] = True, _mode(event.module)
        if len(self._called) > 4 * len(
            self._modules
        ):  # modules that are made for one call pile up in a long evaluation
            self._called = {key: mode for key, mode in self._called.items() if key[0].reference() is not None}

    def _optimizer(self, optimizer: Any, site: Site | None = None) -> _Optimizer:
        if (own := self._optimizers.get(optimizer)) is None:
            own, self._has_news = _Optimizer(Held(type(optimizer).__name__, site and site[:2])), True
            self._optimizers.put(optimizer, own)
        return own

    def _all_modules(self) -> list[_Module]:
        return list(dict.fromkeys(each for model in self._models.values() for _, each in model.modules))

    def _can_look(self) -> bool:
        return self._block in self._watch.blocks and self._watch.can_use_tensors()

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if end.start.inside is not None or not self._can_look():
            return
        self._pid, self._rank = os.getpid(), current_rank()
        if self._has_news:
            self._look()
        self._count_modes()
        if self._stepped_inside:
            self._stepped_inside.clear()
            self._look_if_due()
        with unobserved():
            for weight, parameter in (each for own in self._all_modules() for each in own.parameters()):
                weight.was_trainable |= parameter.requires_grad
                weight.was_frozen |= not parameter.requires_grad
                weight.look_at_gradient(parameter, self._watch)

    def _count_modes(self) -> None:
        """A container is never called, and under torch.compile no call is seen. They go by their mode now."""
        called, self._called = self._called, {}
        for (own, has_graph), mode in called.items():
            own.passes[not has_graph][mode] += 1
        active = {own for own, _ in called}
        for model in self._models.values():
            if not active or any(own in active for _, own in model.modules):
                for _, own in model.modules:
                    if (module := own.reference()) is not None:
                        own.passes[-1][_mode(module)] += 1

    def _stepping(self, event: events.OptimizerStep) -> None:
        """Optimizers may step inside backward, one for each parameter, and clear the gradients there."""
        own = self._optimizer(event.optimizer)
        if not (in_backward() and self._can_look()):
            return
        if self._has_news:
            self._look()
        with unobserved():
            for parameter in parameters_of(event.optimizer):
                for weight in self._weights.get(id(parameter), ()):
                    weight.look_at_gradient(parameter, self._watch)
        for model in own.models:
            model.steps[own.held] += (model, own.held) not in self._stepped_inside
            self._stepped_inside.add((model, own.held))

    def _stepped(self, event: events.OptimizerStepped) -> None:
        own = self._optimizer(event.optimizer)
        if self._block in self._watch.blocks:
            self._has_stepped = True
            self._look_if_due()
            for model in own.models:
                model.steps[own.held] += 1

    def _step_end(self, _: events.StepEnd) -> None:
        """The table is sent now and then, for a job that will be killed."""
        if not self._has_stepped:
            self._look_if_due()
        self._has_stepped, steps = False, self._block.steps.begun
        if steps.bit_count() == 1 and self._can_look():
            self._send()

    def _closing(self, _: events.Closing) -> None:
        if self._pid == os.getpid() and self._watch.can_use_tensors():  # a loader's worker has only copies
            self._look()
            self._send()

    def _look_if_due(self) -> None:
        steps = self._block.steps.begun
        is_due = self._samples < _SAMPLES + _SAMPLES_A_STEP * steps or steps >= _GROWTH * self._looked_in
        if (is_due or self._has_news or steps.bit_count() == 1) and self._can_look():
            self._look()

    def _look(self) -> None:
        holders = dict[int, list[_Optimizer]]()
        for optimizer, own in self._optimizers.items():
            own.models = []
            for parameter in parameters_of(optimizer):
                holders.setdefault(id(parameter), []).append(own)
        if self._has_news or self._mark != module_mark():
            self._find_models(set(holders))
        self._has_news, self._mark, self._looked_in = False, module_mark(), self._block.steps.begun
        self._weights.clear()
        with unobserved():
            for model in self._models.values():
                if not model.is_freed:
                    self._look_at(model, holders)

    def _look_at(self, model: _Model, holders: dict[int, list[_Optimizer]]) -> None:
        model.last_step = self._block.explanation.steps
        for _, own in model.modules:
            if (module := own.reference()) is not None:
                own.last_mode = _mode(module)
                own.weights = {name: own.weights.get(name) or Weight() for name, _ in own_parameters(module)}
            for weight, parameter in own.parameters():
                self._samples += 1
                self._weights.setdefault(id(parameter), []).append(weight)
                weight.look(parameter)
                for optimizer in holders.get(id(parameter), ()):
                    weight.holders[optimizer.held] = None
                    model.steps[optimizer.held] += 0
                    optimizer.models += [model] * (model not in optimizer.models)

    def _find_models(self, held: set[int]) -> None:
        """Not a slice of another, nor one that has no weights, nor an older one that this block has no use for."""
        models, shown = dict[_Module, _Model](), set[int]()
        for tree in model_trees():
            keys = {id(each) for _, module in tree for _, each in own_parameters(module)}
            if keys - shown and (keys & held or any(self._modules.get(each) for _, each in tree)):
                shown |= keys
                root = self._module(tree[0][1])
                models[root] = self._models.get(root) or _Model(self._block.steps.ended)
                models[root].modules = [(name, self._module(each)) for name, each in tree]
        freed = [root for root, each in self._models.items() if each.is_freed and each.is_used]
        self._left_out += len(freed[:-_MOST_FREED])
        kept = {*freed[-_MOST_FREED:], *models}
        self._models = {root: each for root, each in self._models.items() if root in kept} | models

    def _send(self) -> None:
        with unobserved():
            for own in self._all_modules():
                for weight in own.weights.values():
                    weight.measure(self._watch, is_last=own.reference() is None)
        self._watch.read_later([], self._measured)

    def _measured(self, _: object) -> None:
        models = [_described(each) for each in self._models.values() if each.is_used]
        source = f"{self._pid} {self._began}"
        self._block.on_table({"source": source, "rank": self._rank, "models": models, "left_out": self._left_out})
