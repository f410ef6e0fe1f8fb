"""A step uses gradients that an earlier step has used, or that a backward for something else has left behind.

Each gradient is summed up in a number, before and after a backward and after a step. One that has the same number as a
backward begins as it had when a step was taken has not been cleared, in whatever way the job might have cleared it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from repros.base.text import listed
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    Site,
    TensorRecord,
    Watch,
    WeakMap,
    events,
    first_uses,
    flow_mark,
    leaves_from,
    names_of,
    parameters_of,
    place,
    unobserved,
    values,
)

_TIMES = 2  # for one optimizer. A single stale step, as where two stages meet, does next to no harm
_RECENT = 16  # optimizers
# In most jobs a backward never finds a gradient. Once one has, so many steps are looked at, and then 4 of every 256.
_FIRST, _SOME, _EVERY = 32, 4, 256
_CLEAR = "Clear them ahead of the first backward that each step is to learn from"
_WORDS = {  # the cause and the fix
    "used": (
        "An earlier step had used them, and nothing has cleared these since, so they add up from step to step.",
        f"{_CLEAR}: call zero_grad on this optimizer, or set each .grad to None.",
    ),
    "repeated": ("It stepped twice with them, and no backward came between.", "Step once for each backward."),
    "shared": (
        "Another optimizer holds them too, and had just stepped with the same gradients.",
        "Give each parameter to one optimizer.",
    ),
    "left": (
        "They still held the gradients of another model's loss, or an attack's, whose backward passed through them.",
        f"{_CLEAR}, and after the backward that left them.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class StaleGradient(Finding):
    kind = "stale-gradient"
    headline = "a step uses gradients that are left over"

    parameters: list[str]

    def identity(self) -> tuple[object, ...]:
        return self.kind, *((at["file"], at["line"]) for _, at in self.at[:1] if at)


class _Mark(NamedTuple):
    tensor: int  # the gradient's id
    norm: float


_Marks = dict[int, _Mark | None]  # by leaf: None if it has no gradient, or one of zeros


@dataclass(eq=False)
class _Stepper:
    """An optimizer, or the job's own code."""

    is_optimizer: bool = True
    leaves: Collection[int] = ()
    began_at: int = 0  # the count of all steps, as its own began
    stale: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class _Pass:
    site: Site | None
    first_uses: dict[int, int]  # by leaf, a node's number
    fed: set[int] = field(default_factory=set)  # the leaves whose gradients it changed
    steppers: set[_Stepper] = field(default_factory=set)  # that stepped between it and the next
    has_grad_after: bool = False  # a call of autograd.grad, whose results may be copied over its own

    @property
    def line(self) -> object:
        return self.site and (self.site[:2], self.site.callers)

    def feeds(self, steppers: Iterable[_Stepper]) -> bool:
        return any(not self.fed.isdisjoint(each.leaves) for each in steppers)

    def reaches_first(self, steppers: Iterable[_Stepper]) -> float:
        uses = (self.first_uses.get(key) for each in steppers for key in each.leaves)
        return min((each for each in uses if each is not None), default=float("inf"))


@dataclass
class _Gradient:
    mark: _Mark
    fed_by: _Pass
    left_by: _Pass | None = None  # the backward whose gradient it should have been cleared of
    used_by: _Stepper | None = None


class _Step(NamedTuple):
    stepper: _Stepper
    site: Site | None
    cleared: Site | None  # the latest zero_grad
    reporter: Reporter


class _Ledger:
    """What each gradient holds. It hears of all that the job did in order, once the numbers have been read."""

    def __init__(self) -> None:
        self._gradients: dict[int, _Gradient] = {}
        self._before: _Marks = {}
        self._latest = _Pass(None, {})
        self._attacks = 0  # passes whose input's gradient the job has read, since the latest step
        self._with_others: list[tuple[_Step, _Pass, list[int]]] = []

    def before_backward(self, marks: _Marks) -> None:
        self.judge_what_others_left()
        self._before = marks
        self._gradients = {key: each for key, each in self._gradients.items() if marks.get(key, each.mark) == each.mark}
        for each in self._gradients.values():
            if each.left_by is None and each.fed_by.steppers:
                each.left_by = each.fed_by

    def after_backward(self, backward: _Pass, marks: _Marks) -> None:
        self._latest, self._gradients = backward, {key: each for key, each in self._gradients.items() if marks.get(key)}
        for key, mark in marks.items():
            if mark and mark != self._before.get(key):
                backward.fed.add(key)
                gradient = self._gradients.setdefault(key, _Gradient(mark, backward))
                gradient.mark, gradient.fed_by = mark, backward

    def grad_called(self) -> None:
        self._latest.has_grad_after = True

    def input_read(self, stepper: _Stepper) -> None:
        """One such pass gives the clean loss's gradients, which adversarial training may want."""
        self._latest.steppers.add(stepper)
        self._attacks += 1

    def after_step(self, step: _Step, marks: _Marks) -> None:
        stale = defaultdict[tuple[str, _Pass], list[int]](list)
        for key, mark in marks.items():
            gradient = self._gradients.pop(key, None)
            if gradient and mark and self._is_the_same(gradient, mark):
                if gradient.left_by:
                    stale[self._how(gradient, step.stepper), gradient.left_by].append(key)
                self._gradients[key] = _Gradient(mark, gradient.fed_by, gradient.fed_by, step.stepper)
        self._latest.steppers.add(step.stepper)
        attacks, self._attacks = self._attacks, 0
        for (how, left_by), leaves in list(stale.items())[:1]:
            if how != "left":
                self._tell(how, step, left_by, leaves, is_sure=how != "shared")
            elif attacks > 1 or any(each.is_optimizer for each in left_by.steppers):
                self._with_others.append((step, left_by, leaves))

    def _is_the_same(self, gradient: _Gradient, now: _Mark) -> bool:
        """Between a backward and its step it may be clipped, unscaled or averaged."""
        may_change = gradient.fed_by is self._latest and not self._latest.has_grad_after
        return now == gradient.mark or (may_change and now.tensor == gradient.mark.tensor)

    def _how(self, gradient: _Gradient, stepper: _Stepper) -> str:
        if gradient.used_by is None:
            return "left"
        if gradient.left_by is not self._latest:
            return "used"
        return "repeated" if gradient.used_by is stepper else "shared"

    def judge_what_others_left(self) -> None:
        """A shared trunk adds up the losses of several heads, and then steps along with the last, which has no more."""
        steps, self._with_others, own = self._with_others, [], self._latest
        if {step.stepper for step, _, _ in steps} != {each for each in own.steppers if each.is_optimizer}:
            return
        for step, other, leaves in steps:
            rivals = [each for each in other.steppers if each.is_optimizer]
            is_one_loss = own.line == other.line and (own.feeds(rivals) or not rivals)
            if own.feeds([step.stepper]) and not is_one_loss:
                # A critic lies behind its actor, and a generator learns through its discriminator. But an encoder may
                # be meant to learn from its decoder's loss, and a model from the loss by which it is attacked.
                is_sure = other.reaches_first(rivals) < other.reaches_first([step.stepper]) or own.feeds(rivals)
                self._tell("left", step, other, leaves, is_sure)

    def _tell(self, how: str, step: _Step, left_by: _Pass, leaves: list[int], is_sure: bool) -> None:
        step.stepper.stale[how] += 1
        if step.stepper.stale[how] < _TIMES or not step.reporter.is_new(StaleGradient, step.site):
            return
        (cause, advice), names = _WORDS[how], names_of(set(leaves))
        own = self._latest.site if self._latest.line != left_by.line else None
        at = [("step", step.site), ("left by", left_by.site), ("backward", own), ("zero_grad", step.cleared)]
        finding = StaleGradient(
            silent=True,
            is_warning=not is_sure,
            at=[(role, place(site)) for role, site in at],
            parameters=names,
            cause=f"The step used the gradients of {listed(names) or 'tensors that are in no module'}. {cause}",
            advice=advice,
            case="no-zero-grad" if how == "used" else None,
        )
        step.reporter.report(finding)


class _Loose(NamedTuple):
    """A leaf that no optimizer holds."""

    key: int
    sample: Tensor
    is_input: bool


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._flow, self._ledger = watch, watch.follow(), _Ledger()
        self._optimizers: WeakMap[Any, _Stepper] = WeakMap()  # the latest to be built or to step comes last
        self._by_hand = _Stepper(is_optimizer=False)
        self._step = self._steps_taken = 0
        self._found_in: int | None = None  # the step in which a backward first found a gradient
        self._is_looking, self._has_stepped = True, False  # since the latest backward
        self._cleared: Site | None = None
        self._loose: dict[TensorRecord, _Loose] = {}  # by its gradient, if the latest backward was watched closely
        self._since = 0
        watch.on(events.OptimizerBuilt, self._built)
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.BackwardEnd, self._backward_end)
        watch.on(events.GradientsCleared, self._gradients_cleared)
        watch.on(events.OptimizerStep, self._stepping)
        watch.on(events.OptimizerStepped, self._stepped)
        watch.on(events.StepEnd, self._step_end)
        watch.on(events.Closed, lambda _: self._ledger.judge_what_others_left())

    def _built(self, event: events.OptimizerBuilt) -> None:
        self._optimizers.put(event.optimizer, _Stepper())
        self._found_in = None

    def _step_end(self, _: events.StepEnd) -> None:
        self._step += 1

    def _held(self) -> dict[int, Tensor]:
        return {id(each): each for optimizer in self._optimizers.last(_RECENT) for each in parameters_of(optimizer)}

    def _is_due(self, start: events.BackwardStart) -> bool:
        is_close = self._watch.is_close()
        if self._found_in is None:
            groups = [*map(parameters_of, self._optimizers.last(_RECENT)), leaves_from(start.roots if is_close else ())]
            if all(each.grad is None for leaves in groups for each in leaves if each.is_leaf):
                return self._step == 0
            self._found_in = self._step
        return is_close or self._step < self._found_in + _FIRST or self._step % _EVERY < _SOME

    def _backward_start(self, start: events.BackwardStart) -> None:
        if start.inside is None and not start.accumulates and self._is_looking:
            self._watch.read_later([], lambda _: self._ledger.grad_called())
        if start.inside is not None or not start.accumulates:
            return
        self._is_looking, self._has_stepped = self._is_due(start) and self._watch.can_use_tensors(), False
        if self._is_looking:
            leaves = self._held() | {id(each): each for each in leaves_from(start.roots)}
            self._look_for_a_step_by_hand(leaves)
            self._read(leaves.values(), self._ledger.before_backward)
        self._loose = {}

    def _backward_end(self, end: events.BackwardEnd) -> None:
        start = end.start
        if not self._is_looking or start.inside is not None or not start.accumulates or end.error is not None:
            return
        held = self._held()
        loose = [each for each in leaves_from(start.roots) if id(each) not in held]
        backward = _Pass(start.site, first_uses(start.roots) if len(self._optimizers) > 1 else {})
        self._read([*held.values(), *loose], partial(self._ledger.after_backward, backward))
        for leaf in loose if self._watch.is_close() else ():
            if leaf.is_leaf and leaf.grad is not None and values.can_sample(leaf.grad) and values.can_sample(leaf):
                with unobserved():
                    known = _Loose(id(leaf), values.sample(leaf), not isinstance(leaf, nn.Parameter))
                self._loose[self._flow.read(leaf.grad, None)] = known
        self._since = flow_mark()

    def _look_for_a_step_by_hand(self, leaves: dict[int, Tensor]) -> None:
        """That is when an operator has read a gradient, and its leaf has moved. An attack makes a new leaf instead."""
        readers = self._flow.readers(self._loose, self._since) if self._loose else {}
        read = [self._loose[gradient] for gradient in readers]
        if any(each.is_input for each in read):
            self._watch.read_later([], lambda _: self._ledger.input_read(self._by_hand))
        if not (read := [each for each in read if each.key in leaves]):
            return
        step, marks = _Step(self._by_hand, [*readers.values()][-1].site, None, Reporter(self._watch)), _Marks()

        def stepped(have_moved: list[float]) -> None:
            if moved := {each.key: marks[each.key] for each, has in zip(read, have_moved, strict=True) if has}:
                self._ledger.after_step(step, moved)

        self._read([leaves[each.key] for each in read], marks.update)
        with unobserved():
            self._watch.read_later([values.differs(it.sample, values.sample(leaves[it.key])) for it in read], stepped)

    def _gradients_cleared(self, _: events.GradientsCleared) -> None:
        if self._is_looking:
            self._cleared = self._watch.here()

    def _stepper(self, optimizer: Any) -> _Stepper:
        return self._optimizers.put(optimizer, self._optimizers.get(optimizer) or _Stepper())

    def _stepping(self, event: events.OptimizerStep) -> None:
        self._stepper(event.optimizer).began_at = self._steps_taken

    def _stepped(self, event: events.OptimizerStepped) -> None:
        stepper = self._stepper(event.optimizer)
        wraps_another, self._steps_taken = stepper.began_at != self._steps_taken, self._steps_taken + 1
        if wraps_another:
            return
        if self._has_stepped and self._found_in is None:
            self._found_in = self._step
        self._has_stepped = True
        if self._is_looking and self._watch.can_use_tensors():
            step = _Step(stepper, self._watch.here(), self._cleared, Reporter(self._watch))
            stepper.leaves = set(map(id, parameters := parameters_of(event.optimizer)))
            self._read(parameters, partial(self._ledger.after_step, step))

    def _read(self, leaves: Iterable[Tensor], then: Callable[[_Marks], object]) -> None:
        marks, gradients, norms = _Marks(), list[tuple[int, int]](), list[Tensor]()
        with unobserved():
            for leaf in leaves:
                marks[id(leaf)], gradient = None, leaf.grad if leaf.is_leaf else None
                if gradient is not None and (norm := values.rough_norm(gradient)) is not None:
                    gradients.append((id(leaf), id(gradient)))
                    norms.append(norm)

        def read(numbers: list[float]) -> None:
            pairs = zip(gradients, numbers, strict=True)
            then(marks | {key: _Mark(gradient, norm) for (key, gradient), norm in pairs if norm > 0})

        self._watch.read_later(norms, read)
