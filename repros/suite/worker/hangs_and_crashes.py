"""The verdict on a trial in which a rank hung or died."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repros.harness.signatures import Crashes, Hangs, Signature
from repros.suite.execution.forks import CallResult
from repros.suite.judging.verdict import Verdict
from repros.suite.worker.rank import has_trained


@dataclass(frozen=True)
class HangsAndCrashes:
    path: str  # of the case file
    text: str
    signatures: Sequence[Signature]
    folder: Path  # the trial's

    def _line(self, call: CallResult) -> tuple[int, str]:
        """The number and the text of the innermost line in the case file."""
        name, lines = self.path.encode("ascii", "backslashreplace").decode(), self.text.split("\n")
        number = next((line for file, line in call.frames if file == name and 0 < line <= len(lines)), 0)
        return number, lines[number - 1].strip() if number else ""

    def _place(self, call: CallResult) -> str:
        number, line = self._line(call)
        return f"in line {number}, `{line}`" if number else "outside the case file"

    def _still_training(self, calls: Sequence[CallResult]) -> dict[int, CallResult]:
        unreported = {rank: each for rank, each in enumerate(calls) if each.status != "finished"}
        return {rank: each for rank, each in unreported.items() if not has_trained(self.folder, rank)}

    def is_expected_hang(self, calls: Sequence[CallResult]) -> bool:
        if any(each.status == "finished" and each.value.record.raised for each in calls):
            return False
        training = self._still_training(calls)
        waits = {rank: self._line(training[rank])[1] if rank in training else None for rank in range(len(calls))}
        return any(isinstance(each, Hangs) and each.is_hang(waits) for each in self.signatures)

    def _death(self, rank: int, call: CallResult) -> Verdict:
        detail = f"rank {rank} {call.detail}" + (f", {self._place(call)}" if call.frames else "")
        if has_trained(self.folder, rank):
            return Verdict("error", f"{detail}, after its training", call.log)
        line = self._line(call)[1]
        fits = any(isinstance(each, Crashes) and each.is_crash(call.code, line, call.log) for each in self.signatures)
        return Verdict("reproduced" if fits else "error", detail, call.log)

    def _hang(self, calls: Sequence[CallResult], waiting: dict[int, CallResult]) -> Verdict:
        training = self._still_training(calls)
        places = "; ".join(
            f"rank {rank} is {self._place(training[rank])}" if rank in training else f"rank {rank} has finished"
            for rank in range(len(calls))
        )
        rank, call = next(iter((training or waiting).items()))
        if call.status == "hung":  # only ever if `is_expected_hang`
            return Verdict("reproduced", f"a hang: {places}", call.log)
        where = places if training else f"after its training, {self._place(call)}"
        return Verdict("error", f"rank {rank} {call.detail} ({where})", call.log)

    def verdict(self, calls: Sequence[CallResult]) -> Verdict | None:
        """None if no rank died or hung. A death comes first, since it makes its peers raise or hang."""
        if deaths := [self._death(rank, each) for rank, each in enumerate(calls) if each.status == "died"]:
            return next((each for each in deaths if each.outcome == "error"), deaths[0])
        for rank, call in enumerate(calls):
            if call.status == "raised":
                return Verdict("error", f"rank {rank} {call.detail}", call.log)
        waiting = {rank: each for rank, each in enumerate(calls) if each.status in ("hung", "timed-out")}
        return self._hang(calls, waiting) if waiting else None
