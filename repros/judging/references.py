"""Run a variant on one rank, and then the references that it is judged by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from repros.harness.case import Case, Variant
from repros.harness.setups import Setup
from repros.harness.signatures import Prediction, Signature
from repros.judging.evidence import Evidence
from repros.judging.recording import record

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


def testify(
    evidence: Evidence,
    case: Case,
    variant: Variant,
    signatures: Sequence[Signature],
    setup: Setup,
    device: torch.device,
    rank: int,
) -> Testimony:
    """References run on the same device at the same precision, with no DDP and no checkpoint."""
    if raised := evidence.raised:
        is_foreseen = any(each.is_raised(raised.types, raised.message, setup.dtype) for each in signatures)
        return Testimony(evidence, is_foreseen)
    reference, plain = variant.reference or case.reference, replace(setup, ranks=0, checkpoint="none")
    every_shard = range(max(1, setup.ranks))
    has_own_buffers = bool(evidence.buffers.keys() - evidence.borrowed_buffers)

    def predicted(prediction: Prediction, shards: Sequence[int]) -> Evidence:
        train, buffers = prediction.train or reference, case.compares_buffers_in(variant)
        return record(train, plain, device, shards, buffers=buffers, withheld=prediction.without_gradient)

    together, apart, float64 = {}, {}, None
    for position, prediction in enumerate(predictions(signatures)):
        if rank == 0:
            together[position] = predicted(prediction, every_shard)
        if setup.ranks > 1 and (has_own_buffers or prediction.without_gradient):
            apart[position] = predicted(prediction, [rank])
    if rank == 0 and case.well_conditioned:
        float64 = record(reference, replace(plain, dtype="float64", scaler=False), device, every_shard)
    return Testimony(evidence, together=together, apart=apart, float64=float64)
