"""Run a variant on one rank, and then the references that it is judged by."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from repros.harness.case import Case, Variant
from repros.harness.setups import Setup
from repros.harness.signatures import Prediction, Signature
from repros.judging.evidence import Evidence
from repros.judging.optimizers import History
from repros.judging.recording import Recording, record
from repros.judging.tolerances import TOLERANCE

SOUND = 0  # the position of the reference itself among the predictions


def predictions(signatures: Sequence[Signature]) -> list[Prediction]:
    """The steps that a run may turn out to have taken: the sound one, then each silent failure's."""
    return [Prediction(), *(signature.prediction for signature in signatures if signature.prediction)]


@dataclass(frozen=True)
class Testimony:
    """All that one rank hands in. Its references are by their position among the predictions."""

    evidence: Evidence
    is_foreseen: bool = False  # what it raised is one of the case's own failures
    together: Mapping[int, Evidence] = field(default_factory=dict)  # on every shard; only from rank 0
    apart: Mapping[int, Evidence] = field(default_factory=dict)  # on this rank's shard alone; only where needed
    float64: Evidence | None = None

    @property
    def is_unforeseen(self) -> bool:
        return self.evidence.raised is not None and not self.is_foreseen


@dataclass(frozen=True)
class Witness:
    """One rank's run of a variant: first `train`, and then `testify`."""

    case: Case
    variant: Variant
    setup: Setup
    device: torch.device
    rank: int
    history: History = field(default_factory=History)

    @property
    def _recording(self) -> Recording:
        return Recording(self.history, self.case.compares_buffers_in(self.variant))

    def train(self) -> Evidence:
        return record(self.variant.train, self.setup, self.device, [self.rank], self._recording)

    def _reference(
        self, prediction: Prediction, shards: Sequence[int], follow_always: bool = False, **changes: Any
    ) -> Evidence:
        """On the same device at the same precision, with no DDP and no checkpoint."""
        train = prediction.train or self.case.reference_for(self.variant)
        setup = replace(self.setup, ranks=0, checkpoint="none", **changes)
        within = math.inf if follow_always else TOLERANCE[self.setup.dtype]
        how = replace(self._recording, follow_within=within, withheld=prediction.without_gradient)
        return record(train, setup, self.device, shards, how)

    def testify(self, evidence: Evidence, signatures: Sequence[Signature]) -> Testimony:
        if raised := evidence.raised:
            dtype = self.setup.dtype
            return Testimony(evidence, any(each.is_raised(raised.types, raised.message, dtype) for each in signatures))
        every_shard = range(max(1, self.setup.ranks))
        has_own_buffers = bool(evidence.buffers.keys() - evidence.borrowed_buffers)
        lacks_gradients = any(gradient is None for gradient in evidence.gradients.values())
        together, apart, float64 = {}, {}, None
        for position, prediction in enumerate(predictions(signatures)):
            if self.rank == 0:
                together[position] = self._reference(prediction, every_shard)
            if self.setup.ranks > 1 and (has_own_buffers or lacks_gradients):
                # For its buffers' sake it has to keep the run's weights, which the other shards moved too.
                apart[position] = self._reference(prediction, [self.rank], follow_always=not lacks_gradients)
        if self.rank == 0 and self.case.well_conditioned:
            float64 = self._reference(Prediction(), every_shard, dtype="float64", scaler=False)
        return Testimony(evidence, together=together, apart=apart, float64=float64)
