"""Find the cuts at each backward, and judge them when an optimizer steps or PyTorch raises."""

from __future__ import annotations

import re
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from repros.explainer.detectors.no_gradient import cuts, wording
from repros.explainer.detectors.no_gradient.cuts import Cut
from repros.explainer.runtime import events, flow, names
from repros.explainer.runtime.blocks import Audience
from repros.explainer.runtime.core import Runtime
from repros.explainer.runtime.memory import parts_of, unobserved
from repros.explainer.runtime.sites import Site
from repros.explainer.runtime.values import fingerprint
from repros.explainer.runtime.wrappers import parameters_of, reduced_by
from repros.messages import NO_HISTORY, UNREDUCED

_PATIENCE = 10  # an optimizer's steps without a gradient, before a cut that may be meant gets a warning
_INDICES = re.compile(r"did not receive grad for rank \d+:([ \d]+)")


@dataclass
class _Step:
    """What its backward passes showed."""

    audience: Audience
    backward: Site | None
    is_close: bool
    cuts: list[Cut] = field(default_factory=list)
    reached: set[int] = field(default_factory=set)


@dataclass
class _Doubt:
    """A cut that may be meant."""

    parameters: frozenset[int]
    audience: Audience
    warning: wording.NoGradient
    is_from_the_start: bool
    checksums: list[Tensor] = field(default_factory=list)  # of one parameter: the first, and the latest
    is_settled: bool = False


@dataclass(eq=False)
class _History:
    """Of one optimizer's parameters, by their ids."""

    steps: int = 0
    idle_since: dict[int, int] = field(default_factory=dict)
    looked_into: set[int] = field(default_factory=set)
    doubts: dict[object, _Doubt] = field(default_factory=dict)  # by line


class Detector:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._flow = runtime, runtime.follow()
        self._step: _Step | None = None
        self._is_over, self._since = True, flow.mark()
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._reduced: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        self._doubting: set[_History] = set()  # these outlive their optimizers
        on = runtime.events.on
        on(events.BackwardStart, self._backward_start)
        on(events.BackwardEnd, self._backward_end)
        on(events.Unscaling, self._unscaling)
        on(events.OptimizerStepped, self._stepped)
        on(events.StepEnd, self._step_end)
        on(events.Wrapped, self._wrapped)
        on(events.DdpForward, self._ddp_forward)
        on(events.Closing, self._closing)

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is not None:
            return
        is_close = self._runtime.is_close()
        if self._step is None or self._is_over:
            self._step, self._is_over = _Step(self._runtime.audience(), start.site, is_close), False
        found: list[Cut] = []
        if is_close:
            roots = [self._flow.read(each, start.site) for each in start.roots if isinstance(each, Tensor)]
            found, reached = cuts.behind(roots)
            if not found and not self._names(reached):  # the way may have led through Python or NumPy
                found, _ = cuts.behind([each for each in self._flow.exits if each.parents[0].order > self._since])
            if start.accumulates:
                self._step.cuts += found
                self._step.reached |= reached
        start.attached[self] = found, is_close

    def _names(self, ids: Collection[int]) -> list[str]:
        return [each.name for key, each in names.parameters().items() if key in ids] if ids else []

    def _backward_end(self, end: events.BackwardEnd) -> None:
        if self not in end.start.attached or self._step is None:
            return
        found, is_close = end.start.attached.pop(self)
        self._since, audience = flow.mark(), self._runtime.audience()
        if isinstance(end.error, RuntimeError) and NO_HISTORY in str(end.error):
            if found:
                starved = self._names(found[0].parameters)
                audience.report(wording.of_cuts(found, starved, end.start.site, raised="autograd"))
            else:
                audience.report(wording.of_bare_loss(end.start.site, None if is_close else audience.closely))
        elif end.error is None and not audience.has_optimizer and any(each.is_never_meant for each in found):
            idle = {key for key, each in names.parameters().items() if each.parameter.grad is None}
            self._tell([each for each in self._starving(idle) if each.is_never_meant])

    def _starving(self, idle: set[int]) -> list[Cut]:
        """This step's cuts, each with the idle parameters that no surer one accounts for."""
        assert self._step is not None
        left, by_line = idle - self._step.reached, dict[object, Cut]()
        for cut in sorted(self._step.cuts, key=lambda each: cuts.HOWS.index(each.how)):
            if own := cut.parameters & left:
                left -= own
                line = cut.site and cut.site[:2]
                known = by_line.get(line, cut._replace(parameters=frozenset()))
                by_line[line] = known._replace(parameters=known.parameters | own)
        return list(by_line.values())

    def _tell(self, found: Sequence[Cut]) -> None:
        assert self._step is not None
        for cut in found:
            if self._step.audience.is_new(wording.NoGradient, cut.site):
                self._step.audience.report(wording.of_cuts([cut], self._names(cut.parameters), self._step.backward))

    def _judge(self, optimizer: Any) -> tuple[set[int], list[Cut]]:
        """Report what is sure. Returns the idle parameters, and the cuts that may be meant."""
        parameters = parameters_of(optimizer)
        idle = {id(each) for each in parameters if each.requires_grad and each.grad is None}
        if not idle or self._step is None or not (found := self._starving(idle)):
            return idle, []
        everything = [*parameters, *(each.parameter for each in names.parameters().values())]
        if not any(id(each) in self._step.reached or each.grad is not None for each in everything):
            self._tell(found)
            return idle, []
        self._tell([each for each in found if each.is_never_meant])
        return idle, [each for each in found if not each.is_never_meant]

    def _unscaling(self, event: events.Unscaling) -> None:
        """With no gradient at all, GradScaler raises before the step."""
        if self._step and self._step.cuts:
            self._judge(event.optimizer)

    def _stepped(self, event: events.OptimizerStepped) -> None:
        if (step := self._step) is None:
            return
        history = self._histories.setdefault(event.optimizer, _History())
        idle, doubtful = self._judge(event.optimizer)
        history.idle_since = {key: history.idle_since.get(key, history.steps) for key in idle}
        history.steps += 1
        overdue = {key for key, since in history.idle_since.items() if history.steps - since >= _PATIENCE}
        if step.is_close:
            history.looked_into |= overdue
        elif overdue - history.looked_into:
            self._runtime.closely.again()
        for cut in doubtful:
            line = cut.site and cut.site[:2]
            if line not in history.doubts and (starved := self._names(cut.parameters)):
                warning = wording.of_cuts([cut], starved, step.backward, is_warning=True)
                is_from_the_start = not any(history.idle_since[each] for each in cut.parameters)
                history.doubts[line] = _Doubt(cut.parameters, step.audience, warning, is_from_the_start)
                self._doubting.add(history)
        if history.doubts:
            self._review(history, parameters_of(event.optimizer), overdue)

    def _review(self, history: _History, parameters: list[Tensor], overdue: set[int]) -> None:
        for line, doubt in list(history.doubts.items()):
            own = [each for each in parameters if id(each) in doubt.parameters]
            if all(each.grad is not None for each in own):
                del history.doubts[line]
            elif not doubt.is_settled:
                with unobserved():
                    parts = [part for each in own[:1] for part in parts_of(each)]
                    doubt.checksums = [*doubt.checksums[:1], *map(fingerprint, parts[:1])]
                if doubt.parameters & overdue:
                    self._settle(doubt)

    def _settle(self, doubt: _Doubt) -> None:
        """Parameters that move with no gradient are updated some other way, as an EMA teacher's are."""
        doubt.is_settled = True
        with unobserved():
            moved = [doubt.checksums[0] != each for each in doubt.checksums[1:]]
        self._runtime.readings.ask(moved, lambda flags: None if any(flags) else doubt.audience.report(doubt.warning))

    def _step_end(self, _: events.StepEnd) -> None:
        self._is_over = True

    def _wrapped(self, event: events.Wrapped) -> None:
        self._reduced[event.ddp] = list(map(id, reduced_by(event.ddp)))

    def _ddp_forward(self, event: events.DdpForward) -> None:
        if event.error is None or UNREDUCED not in (message := str(event.error)):
            return
        reduced = self._reduced.get(event.ddp) or list(map(id, reduced_by(event.ddp)))
        indices = _INDICES.search(message)
        idle = {reduced[at] for at in map(int, indices[1].split()) if at < len(reduced)} if indices else set()
        audience = self._step.audience if self._step else self._runtime.audience()
        if self._step and (found := self._starving(idle)):
            for cut in found:
                audience.report(wording.of_cuts([cut], self._names(cut.parameters), self._step.backward, raised="DDP"))
            return
        unused = [each for key, each in names.parameters().items() if key in idle]
        uses = [each for each in self._flow.uses(idle) if each.context and each.context.in_ddp]
        audience.report(wording.of_unused(unused, uses[-1] if uses else None, self._runtime.here()))

    def _closing(self, _: events.Closing) -> None:
        for doubt in (doubt for history in self._doubting for doubt in history.doubts.values()):
            if doubt.is_from_the_start and not doubt.is_settled:
                self._settle(doubt)
