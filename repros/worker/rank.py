"""One rank's part in a trial: import the case, train, and compute the references."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from repros import catalog, explain
from repros.catalog import declaration
from repros.execution.rank import Seat
from repros.harness.setups import Setup
from repros.judging.evidence import Evidence, Raised
from repros.judging.references import Testimony, Witness


@dataclass(frozen=True)
class Part:
    """What a rank is sent."""

    path: Path
    text: str
    variant: str
    setup: Setup
    failures: Sequence[int]  # positions in the variant's `fails`: those that would count as reproduced
    explain: bool


@dataclass(frozen=True)
class Reply:
    testimony: Testimony
    findings: list[dict[str, Any]] = field(default_factory=list)


@contextlib.contextmanager
def _observed(explaining: bool) -> Iterator[list[dict[str, Any]]]:
    if not explaining:
        yield []
        return
    told: list[dict[str, Any]] = []
    with explain(quiet=True) as explanation:
        yield told
    told += [*explanation.findings, *({**each, "is_warning": True} for each in explanation.warnings)]


def play(part: Part, seat: Seat) -> Reply:
    try:
        case = declaration.imported(catalog.parse(part.path, part.text).source)
        variant = case.variant(part.variant)
        seat.join()  # after the import, which may set variables that the group reads
    except Exception as error:
        # Never the case's own failure, whatever it says.
        return Reply(Testimony(Evidence(replace(Raised.of(error), types=(f"{type(error).__name__} before training",)))))
    witness = Witness(case, variant, part.setup, seat.device, seat.rank)
    with _observed(part.explain) as findings:
        evidence = witness.train()
    return Reply(witness.testify(evidence, [variant.fails[position].signature for position in part.failures]), findings)
