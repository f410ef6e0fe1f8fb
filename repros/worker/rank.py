"""The life of one rank: join the group, train, and on rank 0 compute the references."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from repros import catalog, compat
from repros.catalog import declaration
from repros.catalog.trial import Trial
from repros.execution.placement import Placement
from repros.harness.signatures import WrongValues
from repros.judging.evidence import Evidence, Raised, gather, gather_alone
from repros.judging.verdict import References

Observer = Callable[[], contextlib.AbstractContextManager[list[dict[str, Any]]]]


@dataclass(frozen=True)
class Report:
    evidence: Evidence
    references: References | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)


def _references(trial: Trial, candidates: Sequence[int], device: torch.device) -> References:
    setup = trial.setup
    wide = replace(setup, dtype="float64", scaler=False)
    signatures = [trial.variant.fails[index].signature for index in candidates]
    return References(
        plain=gather_alone(trial.reference, setup, device),
        float64=gather_alone(trial.reference, wide, device) if trial.case.well_conditioned else None,
        predicted={
            position: gather_alone(signature.predicted, setup, device)
            for position, signature in enumerate(signatures)
            if isinstance(signature, WrongValues)
        },
    )


def run_rank(
    trial: Trial, candidates: Sequence[int], placement: Placement, folder: Path, observe: Observer, rank: int
) -> Report:
    """`candidates` index the variant's `fails`: the failures that would count as reproduced."""
    device = torch.device(placement.devices[rank])
    try:
        compat.make_exact()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        case = declaration.imported(catalog.read(trial.path).source)
        trial = replace(trial, case=case, variant=case.variant(trial.variant.name))
        if placement.backend:
            store = dist.FileStore(str(folder / "store"), trial.setup.ranks)  # no port to share
            dist.init_process_group(placement.backend, store=store, rank=rank, world_size=trial.setup.ranks)
    except Exception as error:
        # Never the case's own failure, whatever it says.
        return Report(Evidence(replace(Raised.of(error), types=(f"{type(error).__name__} before training",))))
    with observe() as findings:
        evidence = gather(trial.variant.train, trial.setup, device, [rank])
    needs_references = rank == 0 and not evidence.raised
    return Report(evidence, _references(trial, candidates, device) if needs_references else None, findings)


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
