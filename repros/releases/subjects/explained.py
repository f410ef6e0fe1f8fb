"""A command under `explain`, whose findings are its outcome: most faults raise nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repros.base.errors import NoAnswer
from repros.base.secrets import Secrets
from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN
from repros.explainer import detectors, require_torch
from repros.explainer.findings import brief
from repros.explainer.job.outside import blank_explanation, task_for
from repros.explainer.settings import Settings
from repros.releases.environments.environment import Environment
from repros.releases.inside import exit_recorder
from repros.releases.subjects import Behaviour
from repros.releases.subjects.command import Command
from repros.releases.subjects.failure import Failure
from repros.watch.job import startup
from repros.watch.job.collector import Collector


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

    def run_once(self, environment: Environment, log: Path) -> Behaviour:
        require_torch(environment.distributions.get("torch"))
        settings = Settings(tuple(detectors.chosen()))
        explanation = blank_explanation(settings)
        variables = {exit_recorder.STARTUP: startup.ADD_BOOT}
        with Collector(task_for(settings), explanation.merge) as collector:
            failure = self._execute(environment, log, variables | {startup.VARIABLE: collector.setting})
            collector.conclude()
        explanation.finish("failed" if failure else None)
        with log.open("a", encoding="utf-8") as file:
            print(f"\n{Secrets(self.words).masked(str(explanation))}", file=file)
        if explanation.is_broken:  # even with a finding: a missing one would move a bisection's boundary
            raise NoAnswer(" ".join(["explain itself failed.", *explanation.notes]))
        if not explanation.steps and not explanation.findings:
            why = failure.detail if failure else "ran no backward" if collector.peers else "never imported torch"
            raise NoAnswer(" ".join([f"explain had nothing to watch: it {why}", *explanation.notes]))
        findings, notes = explanation.findings, " ".join(explanation.notes)
        if failure and not _is_accounted_for(failure, findings):  # so it may not have reached its other faults
            raise NoAnswer(f"it failed ({failure.detail}), and explain found no fault that accounts for that")
        kinds = sorted({f"{each['kind']} ({'silent' if each['silent'] else 'raised'})" for each in findings})
        detail = "; ".join(map(brief, findings)) or "explain found no fault"
        return Behaviour(", ".join(kinds) or "no fault", detail, notes, findings=findings)
