"""State that was kept or loaded does not reach the run that needs it.

- A kept `state_dict` is a view of the live weights, and is used as a snapshot after they have moved on.
- Weights are read or loaded, and the model that then runs does not hold them.
- An optimizer's state is loaded, and its schedule starts again, or a new optimizer steps in its place.
- A schedule is resumed, and the optimizer's state stays in the file.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from repros.base.text import listed
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    ParameterSet,
    Ref,
    Resume,
    Run,
    Runs,
    Shapes,
    Site,
    Take,
    Watch,
    WeakSet,
    Weight,
    Weights,
    events,
    has_optimizer_state,
    named_tensors,
    parameters_in,
    parameters_of,
    place,
    unobserved,
    values,
)

_MOST_PENDING = 16
_SPENT, _FLOOR = 0.005, 0.12  # of its peak rate: a schedule has ended, or may have
_ADVICE = {
    "view": "Keep a copy: copy.deepcopy of the state_dict, or a clone() of each tensor.",
    "keys": "Rename the keys to the model's own, and load them with strict=True.",
    "file": "Pass the weights that were read to the model's load_state_dict.",
    "dropped": "Run the model that was loaded.",
    "initialized": "Initialize first, and load afterwards.",
    "scheduler": "Load the scheduler's state_dict along with the optimizer's, once both are built "
    "(and save it, if the checkpoint lacks it).",
    "by hand": "Where you compute the learning rate, count on from the step at which the checkpoint was saved.",
    "unloaded": "Load the optimizer's state_dict too.",
    "optimizer": "Load the state into the optimizer that steps, after it is built.",
}


@dataclass(frozen=True, kw_only=True)
class StateLost(Finding):
    kind = "state-lost"
    headline = "a snapshot or checkpoint does not restore what it should"

    def identity(self) -> tuple[object, ...]:
        """One view may be used on several lines."""
        return self.kind, *[(each["file"], each["line"]) for _, each in self.at if each][:1]


class _Level(IntEnum):
    NOTHING, WARNING, FINDING = range(3)


def _sure_if(is_sure: object) -> _Level:
    return _Level.FINDING if is_sure else _Level.WARNING


def _tell(reporter: Reporter, how: str, cause: str, level: _Level, **sites: Site | None) -> None:
    if level is not _Level.NOTHING and reporter.is_new(StateLost, next(iter(sites.values())), level):
        at, is_warning = [(role, place(site)) for role, site in sites.items() if site], level is _Level.WARNING
        advice, case = _ADVICE[how], "resume-restarts-schedule" if how == "scheduler" else None
        reporter.report(StateLost(silent=True, is_warning=is_warning, at=at, cause=cause, advice=advice, case=case))


class _Views:
    """A view may be live on purpose. Then no later one takes its place unused, and it is never loaded back."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self.weights = watch, Weights(watch, self._taken, partial(self._back, "copied"))
        self._used: deque[tuple[Take, bool, Reporter, str, Site | None]] = deque(maxlen=_MOST_PENDING)
        watch.on(events.StateLoading, self._loading)
        watch.on(events.FileSaved, lambda event: self._use(self.weights.takes_in(event.content), "saved"))
        watch.on(events.Closing, self._closing)

    def _back(self, role: str, take: Take) -> None:
        cause = "The snapshot is no copy: it shares its memory with the live state, so restoring it changes nothing."
        _tell(Reporter(self._watch), "view", cause, _Level.FINDING, taken=take.site, **{role: self._watch.here()})

    def _several(self, reporter: Reporter, is_sure: bool, **sites: Site | None) -> None:
        cause = "Snapshots from different times share their memory with the live weights, so they are all the same."
        _tell(reporter, "view", cause, _sure_if(is_sure), **sites)

    def _taken(self, take: Take) -> None:
        """The one before is still alive in `best = model.state_dict()`, so it takes two more."""
        if take.snapshots > 2:
            self._several(Reporter(self._watch), take.is_state, taken=take.site)

    def _loading(self, event: events.StateLoading) -> None:
        takes, of = self.weights.takes_in(event.state), self.weights.of
        if isinstance(event.owner, Optimizer):
            is_back = any(take.weights[0] in map(of, parameters_of(event.owner)) for take in takes)
        else:
            given = dict(named_tensors(event.state))
            named = ((own, given[name]) for name, own in parameters_in(event.owner) if name in given)
            pairs = [(weight, own, new) for own, new in named if (weight := of(own))]
            are_own = {of(new) is weight for weight, _, new in pairs}
            # It sets some weights or buffers, and keeps the rest as they are. A parameter itself is no snapshot.
            if len(are_own) != 1 or any(new is own for _, own, new in pairs):
                return
            known = sorted((take for weight, _, _ in pairs for take in weight.takes), key=lambda take: take.version)
            if is_back := are_own.pop():  # views of views are not always followed
                takes = takes or [take for take in known if take.is_kept or not take.used_at][-1:]
            elif not takes and (last := self.weights.last_state) and last.snapshots > 1:
                self._several(Reporter(self._watch), True, taken=last.site, loaded=self._watch.here())
            elif not takes:
                self._check_mixture([take for take in known if take.is_kept and not take.used_at], pairs)
        if is_back and (stale := [take for take in takes if take.is_stale]):
            self._back("loaded", stale[0])
        else:
            self._use(takes, "loaded")

    def _check_mixture(self, kept: list[Take], pairs: list[tuple[Weight, Tensor, Tensor]]) -> None:
        """A step from one snapshot towards another changes nothing if both are views."""
        old = next((take for take in kept if take.is_repeated and take.is_stale), None)
        if old and old.version < kept[-1].version and self._watch.can_use_tensors():
            moved = [(own, new) for weight, own, new in pairs if weight.moved > old.version and values.can_sample(new)]
            with unobserved():
                flags = [values.apart(values.sample(own), values.sample(new), 1e-6) for own, new in moved[-4:]]
            tell = partial(self._several, Reporter(self._watch), True, taken=old.site, loaded=self._watch.here())
            self._watch.read_later(flags, lambda differs: differs and not any(differs) and tell())

    def _use(self, takes: list[Take], role: str) -> None:
        for take in takes:
            alike = [each for each in takes if (each.weights, each.of_optimizer) == (take.weights, take.of_optimizer)]
            if take.is_stale and any(each.version > take.version for each in alike):
                self._several(Reporter(self._watch), True, taken=take.site, **{role: self._watch.here()})
            elif take.is_stale and not any(take is each[0] for each in self._used):
                # A line at the top of the loop picks nothing: it has run each time round.
                is_routine = take.is_from_start and self.weights.steps - take.steps <= take.interval
                is_best = take.supersedes and not is_routine
                self._used.append((take, is_best, Reporter(self._watch), role, self._watch.here()))
                self._watch.set_pending(self, True)
            if len(take.used_at) < 3:
                take.used_at.add(take.version_now)

    def _closing(self, closing: events.Closing) -> None:
        while self._used and closing.is_last and not closing.has_failed:
            take, is_best, reporter, role, site = self._used.popleft()
            is_only_use = len(take.used_at - {take.version}) == 1
            if is_best or (is_only_use and role == "loaded" and not closing.is_cut_short):
                cause = f"The snapshot is no copy: training changed it between when it was taken and {role}."
                _tell(reporter, "view", cause, _sure_if(is_best and is_only_use), taken=take.site, **{role: site})


@dataclass(eq=False)
class _Arrival:
    """Weights that were read or loaded, until a model runs with them or without them."""

    how: str
    reporter: Reporter
    site: Site | None
    time: int
    target: ParameterSet = field(default_factory=ParameterSet)  # what they were loaded into, or were meant for
    shapes: Shapes = field(default_factory=Shapes)
    module: Ref[nn.Module] | None = None
    cause: str = "No model ran with these weights. One of the same shapes ran with its initial values."
    level: _Level = _Level.FINDING
    is_replaced: bool = False  # the loaded model was still alive when the latest layer was built
    twin: ParameterSet = field(default_factory=ParameterSet)  # an untrained model of those shapes, which has run
    twin_at: dict[str, Site | None] = field(default_factory=dict)
    was_meant: bool = False  # for the twin, by the look of it
    is_twin_early: bool = False  # it was built ahead of the latest training, as a baseline is
    has_rival: bool = False  # a trained model of those shapes has run too

    @property
    def is_held(self) -> bool:
        return self.module is not None and self.module() is not None


def _lost_to_twin(arrival: _Arrival, last_copy: int) -> _Level:
    """Whether the twin has run in place of what arrived. Or else that was a check, and the twin is a baseline."""
    twin, is_file = arrival.twin, arrival.how == "file"
    may_be_passed_on = twin.copied or (last_copy if is_file else arrival.target.taken) > arrival.time
    if may_be_passed_on:
        return _Level.NOTHING
    if not twin.is_untrained:  # unless it was meant, it is the next run, or the loaded model's turn is to come
        return _sure_if(not is_file and not arrival.is_twin_early) if arrival.was_meant else _Level.NOTHING
    was_waiting = twin.moved <= arrival.time and not arrival.is_twin_early
    if arrival.has_rival:
        return _Level.WARNING if was_waiting else _Level.NOTHING
    return _sure_if(arrival.was_meant and (was_waiting or (is_file and twin.taken > arrival.time)))


class _Loads:
    """A load is judged when a model next runs: the job may try another way first, or only test that a file loads."""

    def __init__(self, watch: Watch, weights: Weights) -> None:
        self._watch, self._weights = watch, weights
        self._offered: object = None  # the step and the test in which trained weights were last read or taken
        self._pending: list[_Arrival] = []
        self._have_run: WeakSet[nn.Module] = WeakSet()  # since the last arrival
        watch.on(events.FileLoaded, self._read)
        watch.on(events.StateTaken, self._taken)
        watch.on(events.StateLoading, self._loading)
        watch.on(events.Forward, self._forward)
        watch.on(events.Registration, self._building)
        watch.on(events.StepEnd, lambda _: self._judge_twins(is_end=False))
        watch.on(events.Closing, self._closing)

    def _offer(self) -> None:
        self._offered = self._weights.steps, Reporter(self._watch).test

    def _taken(self, event: events.StateTaken) -> None:
        if isinstance(event.owner, nn.Module) and (take := self._weights.last_state) and take.is_trained:
            self._offer()

    def _expect(self, how: str, **facts: Any) -> None:
        arrival = _Arrival(how, Reporter(self._watch), self._watch.here(), self._weights.time(), **facts)
        self._pending, self._have_run = [*self._pending[1 - _MOST_PENDING :], arrival], WeakSet()

    def _read(self, event: events.FileLoaded) -> None:
        tensors = named_tensors(event.content)
        if any(name.endswith("weight") for name, _ in tensors):
            self._offer()
            self._expect("file", shapes=Shapes(tensors))

    def _loading(self, event: events.StateLoading) -> None:
        self._pending = [each for each in self._pending if each.how != "file"]
        if isinstance(event.owner, nn.Module) and isinstance(event.state, dict):
            before = ParameterSet.of(event.owner, self._weights)
            if (is_new := before.is_untrained) or not before.names <= event.state.keys():
                known = event.owner, event.state, before, self._weights.time(), is_new
                self._watch.after_load(event, partial(self._loaded, *known))

    def _loaded(self, module: nn.Module, state: dict[str, Any], before: ParameterSet, time: int, was_new: bool) -> None:
        own = ParameterSet.of(module, self._weights)
        loaded = own.where(lambda _, weight: weight.copied > time or weight not in before.weights)
        missed = own.where(lambda name, weight: name not in state and weight not in loaded.weights)
        unused = named_tensors({name: each for name, each in state.items() if name not in own.names})
        misnamed = Shapes(unused).fit(missed.shapes)  # elements that were given, but under other keys
        had_weights = self._offered == (self._weights.steps, Reporter(self._watch).test)
        cause = f"load_state_dict set {len(loaded)} of the model's {len(own)} parameters."
        if misnamed > loaded.size and min(len(missed), len(unused)) > len(loaded):
            cause += f" It looked for {listed(list(missed.names), 2)}, and was given {listed(list(state), 2)}."
            self._expect("keys", target=missed, cause=cause, level=_sure_if(misnamed > 2 * loaded.size))
        elif was_new and loaded and (had_weights or not before.taken):  # a good load, if this model goes on to run
            self._expect("dropped", target=loaded, shapes=loaded.shapes, module=Ref(module))
        elif was_new and not loaded and had_weights and self._has_nothing_new(state, own):
            self._expect("keys", target=own, cause=f"{cause} It was given no weights, or only the model's own.")

    def _has_nothing_new(self, state: dict[str, Any], own: ParameterSet) -> bool:
        return not state or any(self._weights.of(each) in own.weights for _, each in named_tensors(state))

    def _building(self, _: events.Registration) -> None:
        for each in self._pending:
            each.is_replaced = each.is_held

    def _forward(self, event: events.Forward) -> None:
        if not self._pending or (module := event.module) in self._have_run:
            return
        self._have_run.add(module)
        own, test = ParameterSet.of(module, self._weights), Reporter(self._watch).test
        for each in list(self._pending):
            fits = each.reporter.test == test and own.shapes.fit(each.shapes)
            if own.weights & each.target.weights or (fits and not own.moved):  # or a deep copy of it runs
                self._pending.remove(each)
                self._judge(each)
            elif fits and not own.is_untrained:
                each.has_rival = True
            elif fits and not each.twin and not (0 < own.taken <= each.time if each.module else own.was_given_out):
                each.twin, each.twin_at = own, {"forward": self._watch.here(), "model": own.initialized_at}
                each.is_twin_early = own.moved <= self._weights.last_step
                was_tried = each.how == "file" and own.taken > 0  # as by `state_dict().update(...)`
                each.was_meant = not each.is_held and (own.moved <= each.time or each.is_replaced or was_tried)
                self._watch.set_pending(self, True)

    def _judge(self, load: _Arrival) -> None:
        layers = load.target.matrices
        again = layers.where(lambda _, weight: weight.is_initial and weight.moved > load.time)
        if load.how == "keys" and load.target.copied <= load.time:
            _tell(load.reporter, "keys", load.cause, load.level, loaded=load.site)
        elif load.how == "dropped" and 2 * len(again) > len(layers) and 2 * again.size > layers.size:
            cause = f"{len(again)} of the {len(layers)} layers that were loaded were initialized again before any use."
            level = _sure_if(len(again) >= 0.8 * len(layers))  # the last few may be, on purpose
            _tell(load.reporter, "initialized", cause, level, loaded=load.site, initialized=again.initialized_at)

    def _judge_twins(self, is_end: bool) -> None:
        """Until a twin is trained, or the job ends, the loaded model may yet run."""
        due = [each for each in self._pending if each.twin and (is_end or not each.twin.is_untrained)]
        for each in due:
            self._pending.remove(each)
            level = _lost_to_twin(each, self._weights.last_copy)
            _tell(each.reporter, each.how, each.cause, level, loaded=each.site, **each.twin_at)

    def _closing(self, closing: events.Closing) -> None:
        if self._pending and closing.is_last and not closing.has_failed:
            if not self._watch.can_see_operators():  # nor is a compiled model's call seen
                for each in [each for each in self._pending if not each.reporter.test]:
                    self._judge(each)
            elif not closing.is_cut_short:
                self._judge_twins(is_end=True)


def _has_started_again(run: Run, earlier: Run, loaded: float) -> _Level:
    """Whether `run` follows the earlier run's schedule from its beginning."""
    new, old = run.schedule, earlier.schedule
    if new and (run.start >= min(earlier.position, 2) or (old and new.settings != old.settings)):
        return _Level.NOTHING  # it goes on where that one was, or is another schedule
    if new and old and run.position > run.start and not (new.is_by_function or new.is_as_new_at(earlier.position)):
        return _Level.FINDING  # the settings tell, even before the rates do
    repeats = run.repeats(earlier, loaded)
    return _sure_if(new or repeats > 1) if repeats else _Level.NOTHING


def _seems_to_start_again(run: Run, resume: Resume, loaded: float) -> _Level:
    """The same, where nothing is known of the earlier run but the state that it has left."""
    new = run.schedule
    if not new or run.start or not run.position or new.is_as_new_at(0) or not new.has_base_rate(resume.base_rate):
        return _Level.NOTHING
    jumps = not 0.8 < (new.first_rate or 0) / loaded < 1.25
    if new.is_by_function:  # which may count from where it left off
        return _Level.FINDING if jumps else _Level.NOTHING
    return _sure_if(jumps and max(run.rates) > loaded)


def _has_run_its_course(run: Run, resume: Resume, loaded: float) -> tuple[bool, bool]:
    """Whether the schedule had ended when the state was saved, and whether it may have."""
    new, earlier = run.schedule, resume.earlier
    peak = earlier.peak if earlier else resume.base_rate or 0
    is_spent, is_low = loaded < _SPENT * peak, loaded <= _FLOOR * peak
    if earlier and new and new.length:
        return is_spent or abs(earlier.position - new.length) <= 1, earlier.position > new.length
    if new and not new.is_by_function:  # StepLR and its like have no end
        return is_spent, is_low and new.follows_load
    is_run_again = earlier is not None and earlier.steps <= run.steps and len(run.rates) > 3
    return is_spent or (is_low and is_run_again), is_low or loaded == peak


def _is_a_resume(run: Run, resume: Resume, loaded: float) -> _Level:
    """Or else a second stage, which is meant to start over. Its scheduler is mostly built after the load."""
    has_ended, may_have_ended = _has_run_its_course(run, resume, loaded)
    is_built_late = run.schedule is not None and run.schedule.follows_load
    if has_ended or (may_have_ended and is_built_late) or run.is_set_by_hand:
        return _Level.NOTHING
    return _sure_if(not may_have_ended and not is_built_late)


class _Resumes:
    """A resume is judged once enough rates have followed it, or at the end."""

    def __init__(self, watch: Watch, weights: Weights) -> None:
        self._watch, self._runs = watch, Runs(watch, weights, on_settled=self._judge)
        self._pending: dict[Run, Reporter] = {}
        self._unloaded: tuple[Reporter, Site | None] | None = None  # an optimizer's state, read since the last step
        watch.on(events.FileLoaded, self._read)
        watch.on(events.StateLoaded, self._loaded)
        watch.on(events.OptimizerStep, self._step)
        watch.on(events.Closing, lambda closing: closing.is_last and list(map(self._judge, list(self._pending))))

    def _read(self, event: events.FileLoaded) -> None:
        if has_optimizer_state(event.content):
            self._unloaded = Reporter(self._watch), self._watch.here()

    def _step(self, event: events.OptimizerStep) -> None:
        """Fine-tuning leaves the optimizer's state in the file too, but its schedule begins at 0."""
        if self._unloaded:
            (reporter, site), self._unloaded, run = self._unloaded, None, self._runs.of(event.optimizer)
            is_new = run.steps == 1 and not run.resume and not any(event.optimizer.state.values())
            if is_new and run.start > 1 and reporter.test == Reporter(self._watch).test:
                cause = f"The schedule resumed at its step {run.start}, but the optimizer's state stayed in the file."
                _tell(reporter, "unloaded", cause, _Level.WARNING, loaded=site, optimizer=run.built_at)

    def _loaded(self, event: events.StateLoaded) -> None:
        if isinstance(event.owner, Optimizer):
            self._pending[self._runs.of(event.owner)], self._unloaded = Reporter(self._watch), None
        if len(self._pending) > _MOST_PENDING:
            self._judge(next(iter(self._pending)))

    def _judge(self, run: Run) -> None:
        if not (reporter := self._pending.pop(run, None)) or not (resume := run.resume):
            return
        if not run.steps and resume.has_state and run.successor:
            cause = "The optimizer that was loaded never stepped. A new one, with no state, stepped in its place."
            _tell(reporter, "optimizer", cause, _Level.FINDING, loaded=resume.site, optimizer=run.successor.built_at)
        elif run.rates and (rate := resume.rate):
            earlier, new = resume.earlier, run.schedule
            level = _has_started_again(run, earlier, rate) if earlier else _seems_to_start_again(run, resume, rate)
            level = min(level, _is_a_resume(run, resume, rate))
            cause = f"The optimizer was resumed at a learning rate of {rate:.3g}, but its schedule started over."
            sites = {"scheduler": new.site if new else None, "taken": earlier.taken_at if earlier else None}
            _tell(reporter, "scheduler" if new else "by hand", cause, level, loaded=resume.site, **sites)


class Detector:
    def __init__(self, watch: Watch) -> None:
        weights = _Views(watch).weights
        _Loads(watch, weights)
        _Resumes(watch, weights)
