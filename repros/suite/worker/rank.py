"""What one rank does in a trial: import the case, train, and compute the references."""

from __future__ import annotations

import contextlib
import fcntl
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from repros import Explanation, explain
from repros.base import files
from repros.suite import catalog
from repros.suite.catalog import declaration
from repros.suite.catalog.trial import Trial
from repros.suite.execution.rank import RankSpec
from repros.suite.judging.records import Raised, TrainingRecord
from repros.suite.judging.references import RankResult, run_with_references
from repros.suite.protocol import RunTrial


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


def has_trained(folder: Path, rank: int) -> bool:
    """From then on a rank runs only our code, so a hang or a crash is not the case's failure."""
    return (folder / f"trained{rank}").exists()


def run_rank(request: RunTrial, failures: Sequence[int], folder: Path, spec: RankSpec) -> RankResult:
    """`failures` are positions in the variant's `fails`, since only a rank imports the functions that those name."""

    def when_trained() -> None:
        """Sleep until no peer is training: gathering a shard must not meet one of the case's collectives."""
        training.close()
        (folder / f"trained{spec.rank}").touch()
        for path in folder.glob("training*"):
            with path.open() as peer:
                fcntl.flock(peer, fcntl.LOCK_SH)

    with (folder / f"training{spec.rank}").open("w") as lock, contextlib.ExitStack() as training:
        fcntl.flock(lock, fcntl.LOCK_EX)
        training.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a data loader's worker may hold the file open
        try:
            case = declaration.imported(catalog.parse(Path(request.path), request.text).source)
            trial = Trial(Path(request.path), case, case.variant(request.variant), request.setup)
            spec.join()  # after the import, which may set variables that the group reads
        except Exception as error:
            # Under another type, so that it can never match the case's own failure.
            raised = replace(Raised.of(error), types=(f"{type(error).__name__} before training",))
            return RankResult(TrainingRecord(raised))
        if request.explain:
            training.enter_context(_explained(folder / f"rank{spec.rank:03}.json"))
        expected = [trial.variant.fails[position] for position in failures]
        return run_with_references(trial, spec.device, spec.rank, expected, when_trained)
