"""A schedule leaves the run without the learning rate that it was meant to have.

The rule goes by the rate of each optimizer's step, whoever set it. An optimizer's rate is that of its fastest group.
How much of a run was still ahead is known only at its end, so until then the most that is told is a warning.
A *tick* is a step of a scheduler.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LambdaLR

from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter, current_rank
from repros.watch.api import (
    RateCurve,
    Site,
    Watch,
    WeakMap,
    events,
    parameters_of,
    place,
    rate_lines,
    rate_of,
    share_groups,
)

_ENOUGH, _MANY = 10, 1000  # steps: to judge a run at all, and to judge one that is still going
_SEVERAL_EPOCHS = 30  # steps, at the least
_RECENT, _MOST_PLACES = 16, 3
_LOW, _VANISHED = 1e-2, 1e-9
# A rate is spent if it stays at this share of its peak, or less, for more than that share of the run. An exponential
# decay over the whole run comes to that only if it ends below a millionth.
_SPENT = {1e-5: 0.4, 1e-3: 0.55, _LOW: 0.7, _VANISHED: 0.1}
_CLOSE = 1.001  # as 0.1 * 0.1 is more than 0.01
_ADVICE = {
    "too fast": "If the schedule counts epochs, step it once an epoch. "
    "If it counts steps, step it once for each optimizer step, and give it the run's total number of optimizer steps.",
    "by hand": "Compute each rate from the initial rate, not the current one, and spread the decay over the whole run.",
    "each batch": "Step ReduceLROnPlateau once an epoch, with that epoch's metric.",
    "wrong way": "Give ReduceLROnPlateau a loss with mode='min', and a score with mode='max'.",
    "too slow": "Step the scheduler after each optimizer step.",
    "never": "Call the scheduler's step(): after each optimizer step, or after each epoch if it counts epochs.",
    "squared": "Have LambdaLR's function return a factor, such as 1.0 at the peak, and not the rate itself.",
    "idle": "Build the scheduler on the optimizer that steps, and build a new one for each new optimizer.",
}


@dataclass(frozen=True, kw_only=True)
class LearningRate(Finding):
    kind = "learning-rate"
    headline = "the learning rate schedule does not fit the training run"

    def identity(self) -> tuple[object, ...]:
        """Further lines may turn up between a warning and its finding."""
        return self.kind, *[(each["file"], each["line"]) for role, each in self.at if each and role == "step"][:1]


def _spent_share(curve: RateCurve) -> float | None:
    """A decay may end at 0, or on a tiny floor, but it does not go on falling below a billionth."""
    is_vanishing = len(curve.turns) > 1 and 0 < curve.last < curve.turns[-2][1] <= _VANISHED * curve.peak
    shares = (each for each in curve.under if each != _VANISHED or is_vanishing)
    return next((each for each in shares if curve.under[each] > _SPENT[each] * curve.steps), None)


def _is_gentle(curve: RateCurve) -> bool:
    """As 1/t is, which is small for most of any long run."""
    return curve.changed_in > curve.steps / 2 and curve.last * curve.steps > curve.peak / 10


@dataclass(eq=False)
class _Run:
    """One optimizer and its schedule. The record outlives them."""

    began: int  # this and `ended` count the steps of all optimizers
    kind: type
    built: Site | None
    rate: float | None  # as it was last seen. Any other was set by hand
    target: float = 0  # what a schedule that starts lower should come to
    is_resumed: bool = False  # or set by hand, so it need not have started from `target`
    curve: RateCurve = field(default_factory=lambda: RateCurve(_SPENT))
    reporter: Reporter | None = None  # from when the rate first fell, or last became low
    at_bottom: Reporter | None = None
    ended: int = 0
    backwards: int = 0  # by its latest step
    step: Site | None = None
    by_hand: int = 0  # falls of the rate
    scheduler: Site | None = None  # where it was built
    scheduler_began: int = 0
    is_lambda: bool = False
    expects_ticks: bool = False  # each would be seen, and if only some ranks lack them, that is `ranks-differ`
    ticks: int = 0
    tick: Site | None = None
    ticked_in: int = 0
    lowered: Counter[tuple[Site | None, Site | None]] = field(default_factory=Counter)  # by which step of which one
    metrics: list[float] = field(default_factory=list)  # a plateau's, lower for better: first, second, best, last two
    wants_lower: bool = True
    rival: _Run | None = None  # it trained in this one's place when the schedule moved
    is_missed: bool = False  # and went on after that

    @property
    def is_eager(self) -> bool:
        return self.ticks + self.by_hand > self.curve.steps / 2

    def found_at(self, rate: float | None) -> None:
        """One steep drop begins a stage of its own, as after a rate finder."""
        if rate is not None and self.rate is not None and rate != self.rate:
            if not self.by_hand and rate < self.curve.last / 10 / _CLOSE:
                self.curve, self.lowered = RateCurve(_SPENT), Counter()
            self.by_hand, self.is_resumed = self.by_hand + (rate < self.rate and self.curve.peak > 0), True
        self.rate = rate

    def add_metric(self, sign: int, metric: float) -> None:
        value, self.wants_lower = sign * metric, sign > 0
        first, second, best, _, last = self.metrics or [value] * 5
        self.metrics = [first, value if self.ticks <= 2 else second, min(best, value), last, value]


class _Verdict(NamedTuple):
    how: str
    cause: str
    is_sure: bool
    seen: Reporter | None = None  # if not the run's


def _takes_over(new: Any, old: Any, is_newer: bool) -> bool:
    """Whether it has the other optimizer's parameters, or those of a model that was built again."""
    ours, theirs = parameters_of(new), parameters_of(old)
    is_twin = is_newer and [each.numel() for each in ours] == [each.numel() for each in theirs]
    return is_twin or not set(map(id, ours)).isdisjoint(map(id, theirs))


def _overlap(one: _Run, other: _Run) -> bool:
    """Whether each was stepping halfway through the other's steps."""
    pairs = (one, other), (other, one)
    return all(own.began < (theirs.began + theirs.ended) / 2 < own.ended for own, theirs in pairs)


def _idle(run: _Run) -> _Verdict | None:
    if not run.rival or not run.is_missed or (rival := run.rival.curve).changed_in:
        return None
    cause = f"The scheduler's optimizer was not stepping. Another trained at a fixed rate of {rival.last:.3g}."
    return _Verdict("idle", cause, run.rival.kind is run.kind or not run.curve.steps)


def _is_counted(metric: float) -> bool:
    """As an accuracy is, or the number of an epoch. A loss is no simple fraction."""
    return math.isfinite(metric) and math.isclose(metric, Fraction(metric).limit_denominator(1000), rel_tol=1e-7)


def _wrong_way(run: _Run, is_spent: bool) -> _Verdict | None:
    """The metric has moved, and hardly ever in the direction that the scheduler wants."""
    (first, _, best, _, last), curve = run.metrics, run.curve
    if curve.falls < 2 or not last - first > max(5 * (first - best), abs(first) * (0.02 if is_spent else 0.1)):
        return None
    may_be_overfitting = run.wants_lower and not all(map(_is_counted, run.metrics))
    if may_be_overfitting and not (last <= 1 or 10 <= first < last <= 100):  # nor is it in the range of a score
        return None
    cause = f"The metric went from {abs(first):.3g} to {abs(last):.3g}, and the scheduler took that for worse."
    is_sure = is_spent and last - first > abs(first) * 0.1 and not may_be_overfitting
    return _Verdict("wrong way", f"{cause} It cut the rate from {curve.peak:.3g} to {curve.last:.3g}.", is_sure)


def _spent(run: _Run, epochs: int) -> _Verdict | None:
    curve, how = run.curve, "too fast" if run.lowered else "by hand"
    if curve.peak <= 0 or not (run.lowered or run.by_hand > 1):  # one change by hand is no schedule
        return None
    fell, of_all = f"The rate fell from {curve.peak:.3g}", f"of {curve.steps} steps"
    if curve.negative >= 3:
        return _Verdict(how, f"{fell} to below 0, so {curve.negative} {of_all} moved to raise the loss.", True)
    share = _spent_share(curve)
    if run.metrics:
        if verdict := _wrong_way(run, bool(share)):
            return verdict
        first, second, _, before, last = run.metrics
        if not run.is_eager or (first != second and not abs(last - before) > abs(last) / 100):
            return None  # training has converged, which is what ReduceLROnPlateau waits for
        how = "each batch"
    is_suspect = run.is_eager and curve.under.get(_LOW, 0) > 0.55 * curve.steps
    if (share or is_suspect) and not _is_gentle(curve):
        most = f"{(share or _LOW) * curve.peak:.3g} or less for the last {curve.under[share or _LOW]} {of_all}"
        is_sure = bool(share) and (run.is_eager or curve.last < _VANISHED * curve.peak)
        return _Verdict(how, f"{fell} to {curve.last:.3g}. It was {most}.", is_sure)
    if run.is_eager and 0 < curve.bottom < 0.6 * curve.steps:
        is_sure = curve.bottom == epochs or run.ticks > 1.5 * curve.steps
        if is_sure or (run.ticks and not run.is_lambda):  # a function of the user's may well be meant to cycle
            cause = f"{fell} to its lowest after {curve.bottom} {of_all}, and then rose again."
            return _Verdict(how, cause, is_sure, run.at_bottom)
    return None


def _starved(run: _Run) -> _Verdict | None:
    """A short job may end in its warm-up. Noam's schedule is built on a rate of 0.1, or more."""
    curve, ticks, target = run.curve, run.ticks, run.target
    reached = f"was at most {curve.peak:.3g}" if curve.peak > 0 else "stayed at 0"
    cause = f"The rate {reached} in all {curve.steps} steps, though it was configured as {target:.3g}."
    called = {0: "never called", 1: "called only once"}.get(ticks, f"called only {ticks} times")
    slowly = partial(_Verdict, "too slow" if ticks else "never", f"{cause} The scheduler's step() was {called}.")
    if curve.peak <= 0 < target:
        return _Verdict("too fast", cause, True) if ticks else slowly(True)
    if run.is_resumed or not 0 < target < 0.5 or (share := curve.peak / target) > 0.4 * _CLOSE:
        return None
    is_rising = not curve.falls and curve.last > curve.first
    if is_rising and 3 <= ticks <= curve.steps / 2:
        return slowly(share <= 0.2 and (ticks - 1) / share > 25)  # a warm-up in epochs would hardly be so long
    is_tiny, is_squared = share <= _LOW * _CLOSE, math.isclose(share, target)
    if run.is_lambda and ticks and not is_rising and (is_squared or (is_tiny and target < 0.1)):
        return _Verdict("squared", f"{cause} LambdaLR multiplies that by what its function returns.", target < 0.1)
    return slowly(False) if is_tiny and ticks < 3 else None


def _never_stepped(run: _Run, epochs: int) -> _Verdict | None:
    """A job may end ahead of its first tick, but hardly after several epochs. Without a DataLoader `epochs` is 0."""
    curve, steps = run.curve, min(run.curve.steps, run.ended - run.scheduler_began)
    if not run.expects_ticks or run.ticks or curve.changed_in or steps < _SEVERAL_EPOCHS or 0 < epochs < 3:
        return None
    cause = f"The scheduler's step() was never called, so the rate stayed at {curve.last:.3g} in all {steps} steps."
    return _Verdict("never", cause, False)


def _places(run: _Run, how: str) -> Iterator[tuple[str, Site | None]]:
    if how == "by hand":
        lines = rate_lines(run.step) if run.step else []
        for line in lines if len(lines) <= _MOST_PLACES else ():
            yield from (("candidate", line.site), ("called", line.called))
    lowered = [each for each, _ in run.lowered.most_common(2) if how not in ("idle", "by hand")]
    for tick, scheduler in lowered or [(run.tick, run.scheduler)]:
        yield from (("scheduled", tick), ("scheduler", scheduler))
    stepping = run.rival if run.rival and how == "idle" else run
    yield from (("optimizer", stepping.built), ("step", stepping.step))


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._steps, self._backwards, self._due, self._most_epochs = watch, 0, 0, _MANY, 0
        self._alive: WeakMap[Any, _Run] = WeakMap()
        self._runs: list[_Run] = []  # those too whose optimizers have died, until they are judged
        self._schedulers: WeakMap[Any, Site | None] = WeakMap()
        self._epochs: WeakMap[Any, int] = WeakMap()
        watch.on(events.OptimizerBuilt, lambda event: self._run_of(event.optimizer, event.site))
        watch.on(events.SchedulerBuilt, self._scheduler_built)
        watch.on(events.SchedulerStepped, self._scheduler_stepped)
        watch.on(events.EpochStart, self._epoch_start)
        watch.on(events.BackwardStart, self._backward_start)
        watch.on(events.OptimizerStepped, self._stepped)
        watch.on(events.Closing, self._closing)

    def _run_of(self, optimizer: Any, built: Site | None = None) -> _Run:
        if (run := self._alive.get(optimizer)) is None:
            if len(self._runs) > 2 * len(self._alive) + _RECENT:
                alive = [each for _, each in self._alive.items()]
                self._judge([each for each in self._runs if each not in alive], is_over=True)
                self._runs = alive
            run = self._alive.put(optimizer, _Run(self._steps, type(optimizer), built, rate_of(optimizer)))
            self._runs.append(run)
        return run

    def _driven_by(self, scheduler: Any) -> list[tuple[Any, _Run]]:
        """A wrapper, such as SAM or Lookahead, shares its groups with the optimizer that steps."""
        run = self._run_of(optimizer := scheduler.optimizer)
        recent = [] if run.curve.steps else self._alive.items()[-_RECENT:]
        return [(optimizer, run), *(each for each in recent if each[1] is not run and share_groups(each[0], optimizer))]

    def _scheduler_built(self, event: events.SchedulerBuilt) -> None:
        self._schedulers.put(event.scheduler, event.site)
        for optimizer, run in self._driven_by(event.scheduler):
            if run.curve.steps:
                run.found_at(rate_of(optimizer))
            run.target = rate_of(optimizer, "max_lr") or rate_of(optimizer, "initial_lr") or 0
            run.scheduler, run.scheduler_began, run.rate = event.site, self._steps, rate_of(optimizer)
            run.is_lambda = isinstance(event.scheduler, LambdaLR)
            run.expects_ticks = type(event.scheduler).step.__module__.startswith("torch.") and not current_rank()

    def _scheduler_stepped(self, event: events.SchedulerStepped) -> None:
        scheduler, built = event.scheduler, self._schedulers.get(event.scheduler)
        for optimizer, run in self._driven_by(scheduler):
            before, run.rate, run.ticks, run.tick = run.rate, rate_of(optimizer), run.ticks + 1, event.site
            if run.rate is None or before is None or run.rate < before:
                run.lowered[event.site and event.site._replace(callers=None), built] += 1
            is_moved = run.rival or run.rate != before
            if is_moved and not run.is_missed and run.ended <= run.ticked_in < self._steps:
                self._look_for_a_rival(optimizer, run)
            run.is_resumed |= getattr(scheduler, "last_epoch", 0) > run.ticks + 1 or (run.ticks > 1 and not run.ended)
            run.ticked_in = self._steps
            if event.metric is not None:
                self._watch.read_number(event.metric, partial(run.add_metric, -1 if scheduler.mode == "max" else 1))

    def _look_for_a_rival(self, optimizer: Any, run: _Run) -> None:
        for other, own in self._alive.items()[-_RECENT:]:
            is_unscheduled = own.ended > run.ticked_in and not (own.curve.changed_in or own.ticks)
            if is_unscheduled and _takes_over(other, optimizer, own.began >= run.scheduler_began):
                run.is_missed, run.rival, run.reporter = run.rival is not None, own, Reporter(self._watch)

    def _epoch_start(self, event: events.EpochStart) -> None:
        epochs = self._epochs.put(event.loader, (self._epochs.get(event.loader) or 0) + 1)
        self._most_epochs = max(self._most_epochs, epochs)

    def _backward_start(self, _: events.BackwardStart) -> None:
        self._backwards += 1

    def _stepped(self, event: events.OptimizerStepped) -> None:
        run = self._run_of(optimizer := event.optimizer)
        if run.backwards == self._backwards:  # a subclass has called its parent's step, or a schedule is being plotted
            return
        self._steps += 1
        run.backwards, run.ended, run.rival, run.is_missed = self._backwards, self._steps, None, False
        run.step = run.step or self._watch.here()
        if (rate := rate_of(optimizer)) is not None:
            self._add(run, rate)
        elif optimizer.param_groups:
            self._watch.read_number(optimizer.param_groups[0].get("lr"), partial(self._add, run))
        if self._steps == self._due:
            self._due *= 2
            self._judge([each for each in self._runs if not each.curve.peak or each.curve.under or each.rival], False)

    def _add(self, run: _Run, rate: float) -> None:
        run.found_at(rate)
        curve, has_fallen = run.curve, rate < run.curve.last
        curve.add(rate)
        if run.reporter is None or curve.under.get(_LOW) == 1 or (has_fallen and curve.falls == 1):
            run.reporter = Reporter(self._watch)
        if has_fallen and not curve.bottom and rate < curve.peak / 5:
            run.at_bottom = Reporter(self._watch)

    def _closing(self, event: events.Closing) -> None:
        if event.is_last:
            self._judge(self._runs, is_over=not (event.has_failed or event.is_cut_short))

    def _verdict(self, run: _Run, is_over: bool) -> _Verdict | None:
        if run.is_missed or run.curve.steps < _ENOUGH:
            return _idle(run)
        is_starved = is_over or (run.curve.steps >= _MANY and not run.curve.peak)
        verdict = (_starved(run) if is_starved else None) or _spent(run, self._most_epochs)
        return verdict or (_never_stepped(run, self._most_epochs) if is_over else None)

    def _judge(self, runs: list[_Run], is_over: bool) -> None:
        """Optimizers that have the same fault at the same time, as a GAN's two may, get one finding."""
        faulty = {run: verdict for run in runs if (verdict := self._verdict(run, is_over))}
        sound = [each for each in self._runs if each not in faulty and each.curve.peak and not each.curve.under]
        while faulty:
            run, (how, cause, is_sure, seen) = next(iter(faulty.items()))
            alike = [each for each in faulty if each is run or (faulty[each].how == how and _overlap(each, run))]
            faulty = {each: faulty[each] for each in faulty if each not in alike}
            if run.reporter is None or run.reporter.has_blamed(run.scheduler):
                continue
            may_be_frozen = how in ("too fast", "by hand") and any(_overlap(each, run) for each in sound)
            lines = {(role, at[:2]): at for each in alike[:_MOST_PLACES] for role, at in _places(each, how) if at}
            if any(role == "candidate" for role, _ in lines):
                cause += " The write to param_groups was not seen: a candidate is a line that may have made it."
            finding = LearningRate(
                silent=True,
                is_warning=not (is_sure and is_over) or may_be_frozen,
                at=[(role, place(site)) for (role, _), site in lines.items()],
                cause=cause,
                advice=_ADVICE[how],
                case="schedule-per-batch" if how == "too fast" else None,
            )
            (seen or run.reporter).report(finding)
