"""Find training data that comes again where new data was meant.

The same batches alone are no fault, as an order may be fixed. Nor is a generator's state that comes again, as an
evaluation may be seeded. So it takes both: the state comes again, and so does what training draws from it. Workers and
data-parallel ranks are meant to differ, so for them the same batches are enough, if those vary from step to step.

A *run* is one optimizer's steps since its weights or state were loaded or reset. Nothing is compared between runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import (
    OPENING,
    Site,
    StepInputs,
    Watch,
    WeakMap,
    events,
    global_state,
    key_of,
    parameters_in,
    parameters_of,
    place,
    seeding_line,
)

Seeded = events.Seeded
Epoch = events.Epoch
_STRETCH = 3  # steps
_MOST = 64  # lines
_SHARED = 6  # samples
_TIMES = 3  # in a row. Twice is told at the end, unless something else has come since

_SHARD = "Give each rank its own part of the data, with a DistributedSampler or by its rank"
_BY_RANK = "Add the rank to the seed that the batches are drawn from. If none is, slice the data by the rank"
_SPLIT = "In __iter__, keep only this worker's share, by the id and num_workers of get_worker_info()"
_ONCE = "Seed the generator once, before training, or put the epoch or step into the seed"
_SET_EPOCH = f"If the sampler has set_epoch, call that with the epoch before each loop. {_ONCE}"
_PER_WORKER = "In worker_init_fn, seed this generator from get_worker_info().seed"
_PER_EPOCH = "Put the epoch into the seed, and set it from the loop, with persistent_workers off"
_ITERATE = "Loop over the loader itself, and start that loop again when it ends"


@dataclass(frozen=True, kw_only=True)
class DataRepeats(Finding):
    kind = "data-repeats"
    headline = "training gets the same data again where new data was meant"

    def identity(self) -> tuple[object, ...]:
        """By its first line, so that a finding takes the place of a warning about that line."""
        return self.kind, *((place["file"], place["line"]) for _, place in self.at[:1] if place)


class _Repeat(NamedTuple):
    cause: str
    places: dict[str, Site | None]
    advice: str
    seeds: Sequence[Seeded] = ()
    is_warning: bool = False
    times: int = _TIMES  # in a row


@dataclass
class _Run:
    weights: set[int] = field(default_factory=set)  # by `key_of`
    opening: list[int] = field(default_factory=list)  # the inputs of its first steps
    first_seeds: set[object] = field(default_factory=set)  # the lines that seeded ahead of the very first
    sample_seeds: dict[Any, Seeded] = field(default_factory=dict)  # of the last epoch
    streaks: dict[object, tuple[object, int]] = field(default_factory=dict)  # what came last, and how often in a row


@dataclass
class _Stretch:
    """The steps that follow a seed, or else the start or the end of a shuffled epoch."""

    start: Seeded | Epoch
    run: _Run | None = None
    reporter: Reporter | None = None
    is_shared: bool = False  # an evaluation or a loader came first, and may be all that drew from the seed
    evaluated_at: int | None = None  # a global generator's state at the last such evaluation
    inputs: list[int] = field(default_factory=list)
    states: list[int | None] = field(default_factory=list)
    lengths: set[int] = field(default_factory=set)  # of the model's inputs

    def state(self) -> int | None:
        return global_state(self.start.generator) if isinstance(self.start, Seeded) and self.start.is_global else None


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _MOST:
        del table[next(iter(table))]


def _tell(reporter: Reporter, repeat: _Repeat) -> None:
    """One seed can show in several ways, so only the first is told, and the first finding after a warning."""
    is_the_first = reporter.is_new(DataRepeats)
    if is_the_first if repeat.is_warning else reporter.is_new(DataRepeats, "finding"):
        places = [pair for each in repeat.seeds for pair in (("seed", seeding_line(each)), ("draw", each.site))]
        loop = repeat.places.get("loop")  # torch's own samplers draw there
        places = [(role, site) for role, site in places if site and not (loop and site[:2] == loop[:2])]
        lines: dict[object, tuple[str, Site]] = {}
        for role, site in (*places, *repeat.places.items()):
            if site:
                lines.setdefault(site[:2], (role, site))
        at = [(role, place(site)) for role, site in lines.values()]
        case = "sampler-epoch-unset" if repeat.advice == _SET_EPOCH else None
        told = partial(DataRepeats, silent=True, is_warning=repeat.is_warning, at=at, case=case)
        reporter.report(told(cause=f"{repeat.cause}.", advice=f"{repeat.advice}."))


def _within_an_epoch(epoch: Epoch) -> Iterator[_Repeat]:
    """Workers that give the same batches, and batches that are made of the same draws."""
    fetches = epoch.fetches.copy()
    digests = [[fetches[at].digest for at in ((worker, 0), (worker, 1)) if at in fetches] for worker in (0, 1)]
    if epoch.is_stream and digests[0] == digests[1] and len(set(digests[0])) > 1:
        cause = f"Each worker reads the whole IterableDataset, so every batch comes {epoch.workers} times in an epoch"
        drawn = next((each.site for each in (*fetches[0, 0].seeded, *fetches[0, 0].inherited) if each.site), None)
        yield _Repeat(cause, epoch.places | {"generator": drawn}, advice=_SPLIT)
    one, two = ([row for at, each in fetches.items() if at[0] == worker for row in each.rows] for worker in (0, 1))
    share_samples = len({*one}) + len({*two}) == len(one + two) >= len({*one, *two}) + _SHARED  # neither has any twice
    if share_samples and any(its != others for its, others in zip(*digests, strict=False)):
        cause = "Two workers give the same samples of the IterableDataset, in different batches"
        yield _Repeat(cause, epoch.places, advice=_SPLIT, is_warning=True)
    if (first := fetches.get((0, 0))) and (0, 1) in fetches and len(fetches) > 2:
        for line, seed in {each.line: each for each in first.seeded if each.state is not None}.items():
            if len({frozenset(each.state for each in it.seeded if each.line == line) for it in fetches.values()}) == 1:
                cause = f"The dataset gives {seed.generator} the same seed for every batch, so its draws repeat"
                yield _Repeat(cause, epoch.places, seeds=[seed], advice=_ONCE)
    if first and (other := fetches.get((1, 0))) and not epoch.is_stream:  # whose workers may split one shuffled order
        for seed in (each for each in first.inherited if each in other.inherited):
            cause = f"Every worker starts {seed.generator} from the same state, so all make the same draws"
            yield _Repeat(cause, {"generator": seed.site} | epoch.places, advice=_PER_WORKER)


def _between_epochs(epoch: Epoch) -> Iterator[tuple[object, object, _Repeat]]:
    """What is to change from one epoch to the next: its name, what it is now, and the fault if it stays so."""
    for seed in {each.line: each for each in epoch.at_start if epoch.order}.values():
        cause = f"The sampler shuffles with {seed.generator} from the same state each epoch, so the order is the same"
        repeat = _Repeat(cause, epoch.places, seeds=[seed], advice=_ONCE if seed.is_global else _SET_EPOCH)
        yield seed.line, (seed.state, epoch.order[:2]), repeat
    first = epoch.fetches.get((0, 0), events.Fetch(0, [], []))
    for seed in first.inherited:
        cause = f"Each epoch's workers start {seed.generator} from the same state, so their draws repeat"
        if seed.is_global and seed.site is None:
            yield seed.generator, seed.state, _Repeat(cause, {"seed": epoch.seeded_at} | epoch.places, advice=_ONCE)
        else:
            yield seed.line, seed.state, _Repeat(cause, {"generator": seed.site} | epoch.places, advice=_PER_WORKER)
    for seed in {each.line: each for each in first.seeded if epoch.is_stream and each.draws != "floats"}.values():
        cause = f"The dataset gives {seed.generator} the same seed each epoch, so the same batches come"
        may_make_samples = not epoch.stores_samples and seed.draws != "order"
        repeat = _Repeat(cause, epoch.places, seeds=[seed], advice=_PER_EPOCH, is_warning=may_make_samples)
        yield seed.line, (seed.state, first.digest), repeat


def _of_each_sample(epoch: Epoch, run: _Run) -> Iterator[_Repeat]:
    """A seed that goes by the index alone. A dataset that stores no samples may be making them from it."""
    seeds = {(epoch.line, epoch.dataset, seed.line, index): seed for index, seed in epoch.seeds_of_samples()}
    again = [seed for key, seed in seeds.items() if run.sample_seeds.get(key) == seed]
    if epoch.stores_samples and len(again) == len(seeds.keys() & run.sample_seeds) > 1:
        cause = f"Each sample gives {again[0].generator} the same seed in every epoch, so its draws never change"
        yield _Repeat(cause, epoch.places, seeds=again[:1], advice=_PER_EPOCH, is_warning=True)
    run.sample_seeds = seeds or run.sample_seeds


def _after_an_epoch(epoch: Epoch, stretch: _Stretch) -> Iterator[tuple[object, object, _Repeat]]:
    """As `_between_epochs`, for a loader that is begun again too soon, or never."""
    if epoch.order and epoch.at_start and len(set(stretch.inputs[:2])) > 1:
        cause = "The first epoch's batches come again in the same order, as from itertools.cycle, with no new shuffle"
        yield epoch, stretch.inputs[:2], _Repeat(cause, epoch.places, advice=_ITERATE, times=2)
    is_the_users = (loop := epoch.places["loop"]) and not loop.inside  # a trainer has an option to overfit a batch
    if epoch.batches == len(stretch.inputs) == 1 and epoch.has_more and is_the_users and not stretch.is_shared:
        cause = "Each step starts the loader again, so training only ever gets its first batch"
        repeat = _Repeat(cause, epoch.places, advice=_ITERATE, is_warning=epoch.is_looped, times=_TIMES + 1)
        yield (epoch.line, epoch.dataset), (epoch.order[:1], (own := epoch.fetches.get((0, 0))) and own.digest), repeat


def _after_a_seed(seed: Seeded, stretch: _Stretch, run: _Run) -> Iterator[tuple[object, object, _Repeat]]:
    """As `_between_epochs`, for what training has drawn from a seed."""
    inputs, states, again = stretch.inputs, stretch.states, f"The job gives {seed.generator} the same seed"
    has_drawn = not seed.is_global or states[0] not in (seed.state, stretch.evaluated_at)
    is_for_training = has_drawn and (seed.is_in_a_loader or seed.line in run.first_seeds) and not stretch.is_shared
    has_set_the_order = seed.is_global and has_drawn and set(inputs).isdisjoint(run.opening)
    repeat = partial(_Repeat, places={}, seeds=[seed], advice=_ONCE)
    if len(set(states)) > 1:
        yield seed.line, states, repeat(f"{again} again, so training repeats its draws")
    elif len(set(inputs)) > 1 and (is_for_training or has_set_the_order) and seed.draws != "floats":
        yield seed.line, (seed.state, inputs), repeat(f"{again} again, and the same batches follow in the same order")
    elif len(inputs) == 1 and is_for_training and seed.state is not None:
        may_be_a_constant = seed.draws == "floats" and seed.rows not in stretch.lengths  # such as a projection
        fault = repeat(f"{again} in every step, so its draws repeat", is_warning=not seed.is_global, times=_TIMES + 1)
        yield seed.line, (seed.state, inputs if may_be_a_constant else states), fault


class Detector:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._run, self._runs = watch, _Run(), WeakMap[Any, _Run]()
        self._stepped: Reporter | None = None  # made as an optimizer ends this step
        self._fed: dict[object, Epoch] = {}  # by their loops: those that have given a batch in this step
        self._steps_fed: WeakMap[Epoch, int] = WeakMap()
        self._starts: dict[object, int | None] = {}  # the state that each line has to give again, to be looked at
        self._stretches: dict[object, _Stretch] = {}
        self._twice: dict[object, tuple[Reporter, _Repeat]] = {}
        self._first: tuple[list[Epoch], list[Seeded]] = [], []  # what the first step's data may have come from
        self._inputs = StepInputs(watch, lambda: self._stretches, self._evaluating)
        watch.on(events.Seeded, self._seeded)
        watch.on(events.EpochStart, self._epoch_start)
        watch.on(events.BatchLoaded, self._batch_loaded)
        watch.on(events.EpochEnd, self._epoch_end)
        watch.on(events.StateLoaded, self._state_loaded)
        watch.on(events.Redrawn, self._redrawn)
        watch.on(events.OptimizerStepped, self._optimizer_stepped)
        watch.on(events.StepEnd, self._step_end)
        watch.on(events.Closed, self._closed)

    def _state_loaded(self, event: events.StateLoaded) -> None:
        """Going back to a checkpoint may replay data on purpose."""
        held = {id(each) for _, each in parameters_in(event.owner)} if isinstance(event.owner, nn.Module) else set()
        for optimizer in self._runs:
            if optimizer is event.owner or not held.isdisjoint(map(id, parameters_of(optimizer))):
                self._runs.discard(optimizer)

    def _redrawn(self, event: events.Redrawn) -> None:
        for optimizer, run in self._runs.items():
            if key_of(event.tensor) in run.weights:
                self._runs.discard(optimizer)

    def _optimizer_stepped(self, event: events.OptimizerStepped) -> None:
        runs, own = self._runs, event.optimizer
        self._run = runs.get(own) or runs.put(own, _Run(set(map(key_of, parameters_of(own)))))
        self._stepped = Reporter(self._watch) if self._fed or self._inputs.is_looking() else None

    def _seeded(self, seed: Seeded) -> None:
        is_again = self._starts.get(line := seed.line, seed.state) == seed.state
        if is_again or seed.is_global:  # a torch.Generator goes on from its first state, through many others
            _put(self._starts, line, seed.state)
            self._close(line)
            self._stretches.pop(line, None)
        if is_again:
            _put(self._stretches, line, _Stretch(seed))

    def _evaluating(self) -> None:
        for each in [each for each in list(self._stretches.values()) if not each.inputs]:
            each.is_shared, each.evaluated_at = True, each.state()

    def _epoch_start(self, event: events.EpochStart) -> None:
        for line, each in list(self._stretches.items()):
            if isinstance(each.start, Seeded) and each.start.is_global:  # a loader draws a seed, even if it needs none
                each.is_shared |= not each.inputs
                self._close(line)
        self._close(line := event.epoch.line)
        _put(self._stretches, line, _Stretch(event.epoch))

    def _batch_loaded(self, event: events.BatchLoaded) -> None:
        if torch.is_grad_enabled():
            _put(self._fed, (event.epoch.line, event.epoch.dataset), event.epoch)

    def _epoch_end(self, event: events.EpochEnd) -> None:
        self._close(line := event.epoch.line)
        self._stretches.pop(line, None)
        if event.epoch.at_start and (self._steps_fed.get(event.epoch) or 0) > 1:
            _put(self._stretches, line, _Stretch(event.epoch))

    def _step_end(self, _: events.StepEnd) -> None:
        stepped, self._stepped, fed, self._fed = self._stepped, None, self._fed, {}
        if self._inputs.is_looking():
            self._inputs.take(partial(self._looked, stepped or Reporter(self._watch), list(fed.values())))
        else:
            self._compare_ranks()
        for epoch in list(fed.values()):
            steps = self._steps_fed.put(epoch, (self._steps_fed.get(epoch) or 0) + 1)
            if 1 < steps <= 2 * epoch.workers + _STRETCH:  # an evaluation's epoch seems to feed the one step after it
                self._judge(epoch, steps, stepped or Reporter(self._watch))

    def _judge(self, epoch: Epoch, steps: int, reporter: Reporter) -> None:
        for repeat in (*_within_an_epoch(epoch), *(_of_each_sample(epoch, self._run) if steps == _STRETCH else ())):
            _tell(reporter, repeat)
        for name, now, repeat in _between_epochs(epoch) if steps == 2 else ():
            repeat = repeat if reporter.has_optimizer else repeat._replace(is_warning=True)  # runs cannot be told apart
            self._count(self._run, (epoch.line, epoch.dataset, name), now, reporter, repeat)
            if first := epoch.fetches.get((0, 0)):  # a dataset that is made anew is known by its values
                self._count(self._run, (epoch.line, name), (now, first.digest), reporter, repeat)

    def _looked(self, reporter: Reporter, fed: list[Epoch], inputs: int) -> None:
        run = self._run
        if len(self._inputs.opening) == 1:
            seeds = [each.start for each in list(self._stretches.values()) if isinstance(each.start, Seeded)]
            self._first = fed, [] if fed else list({each.generator: each for each in seeds}.values())[-4:]
        if not run.opening:
            run.first_seeds = set(self._stretches)
        if len(run.opening) < _STRETCH:
            run.opening.append(inputs)
        for line, each in list(self._stretches.items()):
            each.run, each.reporter, each.lengths = each.run or run, reporter, self._inputs.lengths
            each.inputs.append(inputs)
            each.states.append(each.state())
            if len(each.inputs) == _STRETCH:
                self._close(line)
        self._compare_ranks()

    def _close(self, line: object) -> None:
        """With no optimizer, a pass may be run again to check it."""
        if (stretch := self._stretches.get(line)) and stretch.run and (reporter := stretch.reporter):
            self._stretches.pop(line, None)
            start, run = stretch.start, stretch.run
            found = _after_a_seed(start, stretch, run) if isinstance(start, Seeded) else _after_an_epoch(start, stretch)
            for name, now, repeat in found if reporter.has_optimizer else ():
                places = repeat.places | {"forward": self._inputs.site}
                self._count(run, name, now, reporter, repeat._replace(places=places))

    def _compare_ranks(self) -> None:
        own, (epochs, seeds) = self._inputs.opening, self._first
        for rank, (other, is_sure) in self._inputs.of_replicas().items():
            steps = min(len(own), len(other))
            are_alike = own[:steps] == other[:steps] and len(set(own[:steps])) > 1
            # Ranks whose results differ with no random draw do different work, such as a part of each sequence.
            if steps >= _STRETCH and are_alike and (is_sure or self._inputs.results.has_drawn):
                harm = "so averaging their gradients adds no data" if is_sure else "and only their random draws differ"
                cause = f"Rank {rank} gets the same batches as its replica, {harm}"
                places = (epochs[-1].places if epochs else {}) | {"forward": self._inputs.site}
                repeat = _Repeat(cause, places, _BY_RANK if seeds else _SHARD, seeds[::-1], is_warning=not is_sure)
                self._twice["ranks"] = Reporter(self._watch), repeat
                if steps == OPENING:
                    _tell(*self._twice.pop("ranks"))
            elif steps >= _STRETCH:
                self._twice.pop("ranks", None)

    def _count(self, run: _Run, name: object, now: object, reporter: Reporter, repeat: _Repeat) -> None:
        last, times = run.streaks.get(name, (None, 0))
        _put(run.streaks, name, (now, times := times + 1 if now == last else 1))
        self._twice.pop((id(run), name), None)
        if times >= repeat.times:
            _tell(reporter, repeat)
        elif times == 2 and repeat.times == _TIMES:
            _put(self._twice, (id(run), name), (reporter, repeat))

    def _closed(self, event: events.Closed) -> None:
        for line in list(self._stretches):
            self._close(line)
        while self._twice:
            _tell(*self._twice.pop(next(iter(self._twice))))
