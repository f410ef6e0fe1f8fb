"""Watch a run's optimizers, and make a reference's optimizers step on the run's gradients.

An optimizer can magnify rounding without bound: Adam makes a full step of it, and Muon mixes it into every element.
Wherever a reference's gradient agrees with the run's, it therefore steps on the run's. Any difference that
is left between the updates then comes from the optimizers.
"""

from __future__ import annotations

import functools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.optim import Optimizer

from repros.base.files import MIB
from repros.suite.judging.measures import floor_among, is_close, portable

HISTORY_LIMIT = 512 * MIB  # past this, a reference steps on its own gradients


@dataclass
class History:
    """The gradients that each parameter was stepped on, in order."""

    gradients: dict[str, list[Tensor]] = field(default_factory=dict)
    size: int = 0

    def add(self, name: str, gradient: Tensor) -> None:
        self.size += gradient.numel() * gradient.element_size()
        if self.size <= HISTORY_LIMIT:
            self.gradients.setdefault(name, []).append(gradient.detach().clone())

    def gather(self) -> None:
        """Make sharded gradients whole while every rank can take part. A reference runs on one rank alone."""
        for gradients in self.gradients.values():
            gradients[:] = [portable(each) if hasattr(each, "full_tensor") else each for each in gradients]


@dataclass
class Optimizers:
    """A training's optimizers. A run writes `history`, and a reference, given a `tolerance`, reads it."""

    parameters: Callable[[], dict[str, nn.Parameter]]
    history: History
    tolerance: float | None
    around_step: Callable[[Optimizer], AbstractContextManager[None]]  # to simulate a failure
    _found: list[Optimizer] = field(default_factory=list)
    _steps: Counter[str] = field(default_factory=Counter)

    def tracking(self) -> Any:
        """A case may step through a library, such as timm's NativeScaler, and never show `run` its optimizer."""
        initialise = Optimizer.__init__

        @functools.wraps(initialise)
        def tracked(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            if type(optimizer).__name__ != "ZeroRedundancyOptimizer":  # another inside it has the state, and steps
                self._watch(optimizer)

        return mock.patch.object(Optimizer, "__init__", tracked)

    def _watch(self, optimizer: Optimizer) -> None:
        """Wrap `step`, since torch 1 has no step hooks. Schedulers need it to stay a method."""
        step: Callable[..., Any] = type(optimizer).step

        @functools.wraps(step)
        def watched(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            with self.around_step(optimizer):
                own = self._before_step(optimizer)
                try:
                    return step(optimizer, *args, **kwargs)
                finally:
                    for parameter, gradient in own:
                        parameter.grad = gradient

        vars(optimizer)["step"] = types.MethodType(watched, optimizer)
        self._found.append(optimizer)

    def _held_by(self, optimizer: Optimizer) -> Iterator[tuple[str, nn.Parameter]]:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return ((name, parameter) for name, parameter in self.parameters().items() if id(parameter) in held)

    def _before_step(self, optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
        """Record the gradients, or swap in the run's. Returns each swapped parameter with its own gradient."""
        stepped = [(name, p, p.grad) for name, p in self._held_by(optimizer) if p.grad is not None]
        if self.tolerance is None:
            for name, _, gradient in stepped:
                self.history.add(name, gradient)
            return []
        floor = functools.cache(lambda: floor_among(portable(gradient) for _, _, gradient in stepped))
        swapped: list[tuple[Tensor, Tensor]] = []
        for name, parameter, own in stepped:
            earlier, history = self._steps[name], self.history.gradients.get(name, ())
            self._steps[name] += 1
            if earlier < len(history) and history[earlier].layout == own.layout:
                theirs, ours = portable(history[earlier]), portable(own)
                if not theirs.equal(ours.to(theirs)) and is_close(theirs, ours, self.tolerance, floor()):
                    parameter.grad = own.detach().clone().copy_(history[earlier])
                    swapped.append((parameter, own))
        return swapped

    def states(self) -> dict[str, dict[str, Any]]:
        """The state of each parameter that an optimizer holds."""
        states: dict[str, dict[str, Any]] = {}
        for optimizer in self._found:
            for name, parameter in self._held_by(optimizer):
                states.setdefault(name, {}).update(optimizer.state.get(parameter, {}))
        return states
