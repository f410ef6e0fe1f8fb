"""Run a variant on one rank, and then the references that it is judged by."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from repros.base.rounding import TOLERANCE
from repros.harness.case import Fails
from repros.harness.setups import AS_REFERENCE, Setup
from repros.harness.signatures import Prediction
from repros.suite.catalog.trial import Trial
from repros.suite.judging.optimizers import History
from repros.suite.judging.recording import RecordOptions, record_training
from repros.suite.judging.records import TrainingRecord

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


def run_with_references(
    trial: Trial, device: torch.device, rank: int, failures: Sequence[Fails], when_trained: Callable[[], None]
) -> RankResult:
    """`trial` must have its case imported."""
    setup, options = trial.setup, RecordOptions(History(), trial.compares_buffers)
    record = record_training(trial.variant.train, setup, device, [rank], options, when_trained)
    if raised := record.raised:
        signatures = (fails.signature for fails in failures if fails.step in (None, record.last_step or 0))
        return RankResult(record, any(s.is_raised(raised.types, raised.message, setup.dtype) for s in signatures))

    def reference(prediction: Prediction, shards: Sequence[int], within: float, **changes: Any) -> TrainingRecord:
        """On the same device at the same precision, with no DDP, sharding, checkpoint or compiler."""
        train, plain = prediction.train or trial.reference, replace(setup, **AS_REFERENCE, **changes)
        following = replace(options, follow_within=within, prediction=prediction)
        return record_training(train, plain, device, shards, following)

    every_shard, tolerance = range(max(1, setup.ranks)), TOLERANCE[setup.dtype]
    has_own_buffers = any(step.buffers.keys() - step.broadcast_buffers for step in record.steps)
    lacks_gradients = any(gradient is None for step in record.steps for gradient in step.gradients.values())
    all_shards, own_shard, float64 = {}, {}, None
    for position, prediction in enumerate(predictions(failures, setup)):
        if rank == 0:
            all_shards[position] = reference(prediction, every_shard, tolerance)
        if setup.ranks > 1 and (has_own_buffers or lacks_gradients or prediction.unsynced):
            # It steps on the run's gradients, to keep the run's weights, which the other shards moved too.
            follows_always = prediction.unsynced or not lacks_gradients
            own_shard[position] = reference(prediction, [rank], math.inf if follows_always else tolerance)
    if rank == 0 and trial.case.well_conditioned:
        float64 = reference(Prediction(), every_shard, tolerance, dtype="float64", scaler=False)
    return RankResult(record, all_shards=all_shards, own_shard=own_shard, float64=float64)
