"""Run a variant on one rank, and then the references that it is judged by."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from repros.harness.case import Fails
from repros.harness.setups import AS_REFERENCE, Setup
from repros.harness.signatures import Prediction
from repros.suite.catalog.trial import Trial
from repros.suite.judging.optimizers import History
from repros.suite.judging.recording import RecordOptions, record_training, start_training
from repros.suite.judging.records import TrainingRecord
from repros.suite.judging.tolerances import TOLERANCE

REFERENCE = 0  # the position of the reference itself among the predictions


def predictions(failures: Sequence[Fails], setup: Setup) -> list[Prediction]:
    """The steps that a run may turn out to have taken: the correct ones, then each silent failure's."""
    found = [Prediction()]
    for fails in failures:
        if prediction := fails.signature.prediction:
            skipped = ("*",) if setup.scaler and prediction.non_finite else prediction.skipped
            found.append(replace(prediction, first_step=fails.step, skipped=skipped))
    return found


@dataclass(frozen=True)
class RankResult:
    """One rank's training and its references, which are keyed by their position in `predictions`."""

    record: TrainingRecord
    is_expected_error: bool = False  # what it raised is one of the case's own failures
    all_shards: Mapping[int, TrainingRecord] = field(default_factory=dict)  # only from rank 0
    own_shard: Mapping[int, TrainingRecord] = field(default_factory=dict)  # only where needed
    float64: TrainingRecord | None = None

    @property
    def has_unexpected_error(self) -> bool:
        return self.record.raised is not None and not self.is_expected_error


@dataclass(frozen=True)
class RankRunner:
    """One rank's run of a variant: first `train`, and then `with_references`."""

    trial: Trial  # with its case imported
    device: torch.device
    rank: int
    history: History = field(default_factory=History)

    def train(self) -> TrainingRecord | Callable[[], TrainingRecord]:
        options = RecordOptions(self.history, self.trial.compares_buffers)
        return start_training(self.trial.variant.train, self.trial.setup, self.device, [self.rank], options)

    def _reference(
        self, prediction: Prediction, shards: Sequence[int], follow_always: bool = False, **changes: Any
    ) -> TrainingRecord:
        """On the same device at the same precision, with no DDP, sharding, checkpoint or compiler."""
        setup = replace(self.trial.setup, **AS_REFERENCE, **changes)
        within = math.inf if follow_always else TOLERANCE[self.trial.setup.dtype]
        options = RecordOptions(self.history, self.trial.compares_buffers, within, prediction)
        return record_training(prediction.train or self.trial.reference, setup, self.device, shards, options)

    def with_references(self, record: TrainingRecord, failures: Sequence[Fails]) -> RankResult:
        setup = self.trial.setup
        if raised := record.raised:
            due = (fails.signature for fails in failures if fails.step in (None, record.last_step or 0))
            return RankResult(record, any(each.is_raised(raised.types, raised.message, setup.dtype) for each in due))
        every_shard = range(max(1, setup.ranks))
        has_own_buffers = any(step.buffers.keys() - step.borrowed_buffers for step in record.steps)
        lacks_gradients = any(gradient is None for step in record.steps for gradient in step.gradients.values())
        all_shards, own_shard, float64 = {}, {}, None
        for position, prediction in enumerate(predictions(failures, setup)):
            if self.rank == 0:
                all_shards[position] = self._reference(prediction, every_shard)
            if setup.ranks > 1 and (has_own_buffers or lacks_gradients or prediction.unsynced):
                # It has to keep the run's weights, which the other shards moved too.
                follows = bool(prediction.unsynced) or not lacks_gradients
                own_shard[position] = self._reference(prediction, [self.rank], follow_always=follows)
        if self.rank == 0 and self.trial.case.well_conditioned:
            float64 = self._reference(Prediction(), every_shard, dtype="float64", scaler=False)
        return RankResult(record, all_shards=all_shards, own_shard=own_shard, float64=float64)
