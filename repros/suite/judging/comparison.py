"""One step of every rank, beside that step of the reference or of a predicted failure."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch

from repros.base.rounding import TOLERANCE
from repros.harness.run import LOSS_SCALE
from repros.harness.setups import Setup
from repros.harness.signatures import Prediction
from repros.suite.judging import defects
from repros.suite.judging.differences import wrong_buffers, wrong_gradients, wrong_notes, wrong_updates
from repros.suite.judging.measures import is_close, is_finite, same
from repros.suite.judging.records import Step, matching
from repros.suite.judging.references import REFERENCE, RankResult

T = TypeVar("T")


def by_rank(problems: Iterable[Iterable[str]]) -> list[str]:
    """Each rank's problems as one list. A problem that rank 0 does not have names its rank."""
    first, *others = map(list, problems)
    return first + [f"{each} on rank {n}" for n, theirs in enumerate(others, 1) for each in theirs if each not in first]


def _except(values: dict[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: value for name, value in values.items() if name not in names}


def _without(step: Step, gradients: Collection[str], updates: Collection[str]) -> Step:
    kept = _except(step.gradients, gradients)
    return replace(step, gradients=kept, updates=_except(step.updates, updates), states=_except(step.states, updates))


@dataclass(frozen=True)
class Comparison:
    ranks: Sequence[RankResult]
    setup: Setup
    number: int  # of the step
    position: int = REFERENCE
    prediction: Prediction = Prediction()  # noqa: RUF009

    @property
    def _tolerance(self) -> float:
        return TOLERANCE[self.setup.dtype]

    @property
    def _correct(self) -> Step:
        return self.ranks[0].all_shards[REFERENCE].steps[self.number]

    def _named(self, patterns: Sequence[str]) -> list[str]:
        return matching(patterns, (name for name, gradient in self._correct.gradients.items() if gradient is not None))

    def _predictable(self, step: Step) -> Step:
        """The step without the values that the signature calls wrong but does not predict."""
        bad = {*self._named(self.prediction.non_finite), *self._named(self.prediction.wrong)}
        return _without(step, bad, bad.difference(self._named(self.prediction.skipped))) if bad else step

    def _unscaled(self, step: Step) -> Step:
        """GradScaler leaves its scale on the gradients that no optimizer holds."""
        left = [name for name in self._named(self.prediction.skipped) if self.setup.scaler and name not in step.states]
        unscaled = {name: gradient / LOSS_SCALE for name in left if (gradient := step.gradients.get(name)) is not None}
        return replace(step, gradients=step.gradients | unscaled)

    @cached_property
    def seen(self) -> list[Step]:
        return [self._predictable(self._unscaled(rank.record.steps[self.number])) for rank in self.ranks]

    @cached_property
    def _all_shards(self) -> Step:
        return self._predictable(self.ranks[0].all_shards[self.position].steps[self.number])

    @cached_property
    def _own_shard(self) -> list[Step]:
        """Each rank's reference on its own shard, where there is one."""
        references = (rank.own_shard.get(self.position) for rank in self.ranks)
        steps = (each.steps[self.number :] if each else () for each in references)
        return [self._predictable(each[0]) if each else self._all_shards for each in steps]

    def _partly_averaged(self) -> list[Step]:
        """The replicas' weights differ, so only their own references can tell what DDP averages."""
        means = {}
        for name in _except(self._all_shards.gradients, self._named(self.prediction.unsynced)):
            if gradients := [each for step in self._own_shard if (each := step.gradients.get(name)) is not None]:
                means[name] = torch.stack(gradients).sum(0) / len(self.ranks)
        return [replace(step, gradients=step.gradients | means) for step in self._own_shard]

    def _step(self, shard: int, reference: Step) -> Iterator[str]:
        seen, noted = self.seen[shard], reference if self.prediction.unsynced else self._all_shards
        yield from wrong_gradients(seen, reference, self._tolerance)
        notes = {key: value for key, value in noted.notes.items() if key[1] == shard}
        notes |= {(name, shard): value for name, value in self.prediction.notes.items()}
        yield from wrong_notes(seen, notes, self._tolerance)
        # If the reference never takes a step, the verdict says so.
        if self.prediction.skipped or any(step.updates for step in self.ranks[0].all_shards[self.position].steps):
            yield from wrong_updates(seen, reference, self._tolerance)

    def _buffers(self) -> list[str]:
        """A rank's statistics come from its own shard, or on every rank from all shards, as SyncBatchNorm's do."""
        pairs = zip(self.seen, self._own_shard, strict=True)
        problems = by_rank(wrong_buffers(seen, own, self._tolerance) for seen, own in pairs)
        if problems and not any(any(wrong_buffers(seen, self._all_shards, self._tolerance)) for seen in self.seen):
            return []
        return problems

    def differences(self, references: Sequence[Step] = ()) -> list[str]:
        """From each rank's entry in `references`, or else from the one over every shard."""
        references = references or [self._all_shards] * len(self.ranks)
        return [*by_rank(self._step(shard, each) for shard, each in enumerate(references)), *self._buffers()]

    def defects(self) -> list[str]:
        # NaN is unequal even to itself, so ranks always disagree on it.
        return by_rank(map(defects.non_finite, self.seen)) or list(defects.disagreements(self.seen))

    def _unexpectedly_right(self, rank: RankResult) -> Iterator[str]:
        prediction, seen = self.prediction, rank.record.steps[self.number].gradients
        for name in self._named([*prediction.non_finite, *prediction.wrong]):
            gradient, right = seen.get(name), self._correct.gradients[name]
            if gradient is None or right is None:
                yield f"{name} has no gradient"
            elif not is_finite(right):
                yield f"the gradient of {name} is not finite in the reference either"
            elif is_finite(gradient) == bool(matching(prediction.non_finite, [name])):
                yield f"the gradient of {name} is {'finite' if is_finite(gradient) else 'not finite'}"
            elif is_close(gradient, right, prediction.at_least):
                yield f"the gradient of {name} is less than {prediction.at_least:.0%} off"

    def _unexpectedly_synced(self) -> Iterator[str]:
        for name in self._named(self.prediction.unsynced):
            first, *others = (step.gradients.get(name) for step in self.seen)
            if first is not None and all(each is not None and same(each, first) for each in others):
                yield f"the ranks agree on the gradient of {name}"

    def deviations(self) -> list[str]:
        """Every way in which the step differs from the predicted silent failure."""
        prediction = self.prediction
        problems = [*by_rank(map(defects.non_finite, self.seen)), *by_rank(map(self._unexpectedly_right, self.ranks))]
        if prediction.unsynced:
            unsynced = self._named(prediction.unsynced)
            problems += defects.disagreements([_without(step, unsynced, unsynced) for step in self.seen])
            return [*problems, *self._unexpectedly_synced(), *self.differences(self._partly_averaged())]
        disagreements = list(defects.disagreements(self.seen))
        if disagreements and self.lost_gradients:
            # DDP waits for every gradient before it averages any, so the others may be left as each rank made them.
            return problems + self.differences(self._own_shard)
        return [*problems, *disagreements, *self.differences()]

    @property
    def lost_gradients(self) -> set[str]:
        """The parameters that have a gradient in a correct step, and none in the predicted one."""
        predicted = self.ranks[0].all_shards[self.position].steps[self.number].gradients
        return {name for name in self._named(["*"]) if predicted.get(name) is None}
