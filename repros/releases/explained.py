"""A command under `explain`, whose findings are its outcome: most faults raise nothing."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repros.errors import NoAnswer
from repros.explainer import require_torch, script, spool
from repros.explainer.findings import brief
from repros.releases import witness
from repros.releases.command import Command
from repros.releases.environment import Environment
from repros.releases.failure import Failure
from repros.releases.subject import Behaviour
from repros.versions import OLDEST_TORCH_TO_EXPLAIN


def _is_accounted_for(failure: Failure, findings: Sequence[dict[str, Any]]) -> bool:
    """By a fault that made PyTorch raise, or by the script's own check of a silent one."""
    if failure.exception == "AssertionError":
        return bool(findings)
    return bool(failure.exception) and not all(finding["silent"] for finding in findings)


@dataclass(frozen=True)
class Explained(Command):
    def oldest(self, package: str) -> str | None:
        return OLDEST_TORCH_TO_EXPLAIN if package == "torch" else None

    def arguments(self, device: str) -> str:
        return f"--explain {super().arguments(device)}"

    def read(self, environment: Environment, log: Path) -> Behaviour:
        require_torch(environment.distributions.get("torch"))
        with tempfile.TemporaryDirectory(dir=log.parent, prefix=".findings-") as name:
            failure = self._execute(environment, log, {witness.STARTUP: script.startup(Path(name))})
            if not any(Path(name).iterdir()):
                raise NoAnswer(
                    f"explain had nothing to watch: it {failure.detail if failure else 'never imported torch'}"
                )
            with spool.collected(Path(name)) as (explanation, _), log.open("a", encoding="utf-8") as file:
                print(f"\n{explanation}", file=file)
        findings, notes = explanation.findings, " ".join(explanation.notes)
        if failure and not _is_accounted_for(failure, findings):  # so it may not have reached its other faults
            raise NoAnswer(f"it failed ({failure.detail}), and explain found no fault that accounts for that")
        kinds = sorted({f"{each['kind']} ({'silent' if each['silent'] else 'raised'})" for each in findings})
        detail = "; ".join(map(brief, findings)) or "explain found no fault"
        return Behaviour(", ".join(kinds) or "no fault", detail, notes, findings=findings)
