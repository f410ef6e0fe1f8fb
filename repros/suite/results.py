"""What a run found, in the shape that result files keep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from repros.base.text import inert
from repros.harness.setups import Setup
from repros.suite.catalog.trial import Trial
from repros.suite.execution.machine import Machine

OUTCOMES = ("reproduced", "clean", "error", "skipped")


@dataclass(frozen=True)
class Result:
    case: str
    variant: str
    role: str
    setup: Setup
    outcome: str
    expected: str
    detail: str = ""
    seconds: float = 0.0
    signature: str = ""  # the failure that was expected, if one was
    backend: str = ""
    traceback: str = ""
    rerun: str = ""
    findings: list[dict[str, Any]] = field(default_factory=list)  # only when run under `explain`
    processes: str = "fresh"  # or "kept": where the verdict came from
    leak: str = ""  # what kept ranks had shown, if fresh ones then showed something else
    unanswered: bool = False  # it was skipped for trouble with the machine, and should have run
    reused: str = ""  # when it was measured, if it comes from an interrupted run
    candidate: bool = False  # its variant needs a device that it has never run on, so no count includes it
    earlier_attempts: list[str] = field(default_factory=list)  # how each ended, if pytest ran its test again
    numbers: dict[str, Any] = field(default_factory=dict)  # of a command, beside those of the release before

    @classmethod
    def of(cls, trial: Trial, outcome: str, expected: str, detail: str, **more: Any) -> Result:
        variant = trial.variant
        names = trial.case.name, variant.name, variant.role
        return cls(*names, trial.setup, outcome, expected, detail, candidate=variant.candidate, **more)

    @property
    def surprise(self) -> bool:
        return self.outcome not in (self.expected, "skipped")

    @property
    def has_changed(self) -> bool:
        return self.numbers.get("status") == "differs"

    @property
    def status(self) -> str:
        """What a report shows: a surprise outranks the outcome."""
        if self.unanswered:
            return "untested"
        return "surprise" if self.surprise else self.outcome

    @property
    def notices(self) -> Iterator[str]:
        """Warnings that an earlier attempt went otherwise."""
        if self.leak:
            yield (
                f"{self.name} was {self.leak} on kept ranks, but {self.outcome} on fresh ones, which counts. "
                "Unless the case is flaky, an earlier trial's state leaked: please report that to repros."
            )
        if earlier := "; ".join(self.earlier_attempts):
            yield f"{self.name} was run again by pytest, and was then {self.outcome}. Earlier: {earlier}"

    @property
    def name(self) -> str:
        return f"{self.case}:{self.variant} [{self.setup.id}]"

    def account(self) -> str:
        """What was expected, what was seen, and how to see it again."""
        expected = f"{self.expected} ({self.signature})" if self.signature else self.expected
        lines = [f"expected: {expected}", f"seen:     {self.outcome} ({self.detail})"]
        lines += [self.traceback.rstrip(), self.rerun and f"rerun:    {self.rerun}"]
        return inert("\n".join(filter(None, lines)))  # pytest prints it too


@dataclass
class Batch:
    """The results from one environment: one entry of `runs` in a result file."""

    packages: dict[str, str]
    python: str
    device: str
    results: list[Result] = field(default_factory=list)
    device_name: str = ""
    untested: str = ""  # why this release could not be tested, or not to the end
    label: str = ""  # what was asked for, such as "2.11.0 diffusers==0.36.0"
    warnings: list[str] = field(default_factory=list)  # about its environment

    @classmethod
    def on(cls, machine: Machine, label: str = "") -> Batch:
        return cls(machine.packages, machine.python, machine.device, device_name=machine.device_name, label=label)

    def conclude(self, stopped: str = "") -> None:
        """Record why this run is incomplete, if it `stopped` early or some trials got no answer."""
        causes = Counter(result.detail for result in self.results if result.unanswered)
        gaps = [f"{count} of its setups got {cause}" for cause, count in causes.items()]
        self.untested = "; ".join(filter(None, [stopped, *gaps]))

    @property
    def ran(self) -> bool:
        return any(result.outcome != "skipped" for result in self.results)


def exit_code(batches: list[Batch]) -> int:
    if any(result.surprise for batch in batches for result in batch.results):
        return 1
    has_gap = any(batch.untested or any(result.unanswered for result in batch.results) for batch in batches)
    return 3 if has_gap or not any(batch.ran for batch in batches) else 0
