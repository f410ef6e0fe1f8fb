"""One rank's part in a trial: import the case, train, and compute the references."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from repros import Explanation, explain
from repros.base import files
from repros.harness.setups import Setup
from repros.suite import catalog
from repros.suite.catalog import declaration
from repros.suite.execution.rank import Seat
from repros.suite.judging.evidence import Evidence, Raised
from repros.suite.judging.references import Testimony, Witness
from repros.suite.worker.finish_line import FinishLine


@dataclass(frozen=True)
class Part:
    """What a rank is sent."""

    path: Path
    text: str
    variant: str
    setup: Setup
    failures: Sequence[int]  # positions in the variant's `fails`: those that would count as reproduced
    explain: bool
    folder: Path  # this trial's own


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Each finding goes to the file at once, since this rank may hang or die."""

    def keep(explanation: Explanation) -> None:
        warnings = ({**each, "is_warning": True} for each in explanation.warnings)
        files.write_text(path, json.dumps([*explanation.findings, *warnings]))

    with explain(quiet=True) as explanation:
        explanation.on_change = keep
        yield
    keep(explanation)


def findings_in(folder: Path) -> list[dict[str, Any]]:
    return [finding for path in sorted(folder.glob("rank*.json")) for finding in json.loads(path.read_bytes())]


def _ready(part: Part, seat: Seat) -> Witness:
    case = declaration.imported(catalog.parse(part.path, part.text).source)
    variant = case.variant(part.variant)
    seat.join()  # after the import, which may set variables that the group reads
    return Witness(case, variant, part.setup, seat.device, seat.rank)


def play(part: Part, seat: Seat) -> Testimony:
    finish_line = FinishLine(part.folder)
    with finish_line.training(seat.rank):
        try:
            witness = _ready(part, seat)
        except Exception as error:
            # Never the case's own failure, whatever it says.
            return Testimony(Evidence(replace(Raised.of(error), types=(f"{type(error).__name__} before training",))))
        with _explained(part.folder / f"rank{seat.rank:03}.json") if part.explain else contextlib.nullcontext():
            evidence = witness.train()
    if not isinstance(evidence, Evidence):
        finish_line.cross(seat.rank)
        evidence = evidence()
    return witness.testify(evidence, [witness.variant.fails[position] for position in part.failures])
