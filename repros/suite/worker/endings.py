"""The verdict on a trial in which a rank hung or died."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repros.harness.case import Fails
from repros.suite.execution.processes import Ending
from repros.suite.judging.verdict import Verdict
from repros.suite.worker.finish_line import FinishLine


@dataclass(frozen=True)
class Endings:
    path: Path  # of the case file
    text: str
    failures: Sequence[Fails]
    finish_line: FinishLine

    def _line(self, ending: Ending) -> tuple[int, str]:
        """The innermost one of the case file, with its number."""
        name, lines = str(self.path).encode("ascii", "backslashreplace").decode(), self.text.split("\n")
        number = next((line for file, line in ending.frames if file == name and 0 < line <= len(lines)), 0)
        return number, lines[number - 1].strip() if number else ""

    def _place(self, ending: Ending) -> str:
        number, line = self._line(ending)
        return f"in line {number}, `{line}`" if number else "outside the case file"

    def _still_training(self, endings: Sequence[Ending]) -> dict[int, Ending]:
        unreported = {rank: each for rank, each in enumerate(endings) if each.how != "finished"}
        return {rank: each for rank, each in unreported.items() if not self.finish_line.is_crossed(rank)}

    def is_the_hang(self, endings: Sequence[Ending]) -> bool:
        if any(each.how == "finished" and each.value.evidence.raised for each in endings):
            return False
        training = self._still_training(endings)
        waits = {rank: self._line(training[rank])[1] if rank in training else None for rank in range(len(endings))}
        return any(fails.signature.is_hang(waits) for fails in self.failures)

    def _whereabouts(self, endings: Sequence[Ending]) -> str:
        training = self._still_training(endings)
        return "; ".join(
            f"rank {rank} is {self._place(training[rank])}" if rank in training else f"rank {rank} has finished"
            for rank in range(len(endings))
        )

    def _death(self, rank: int, ending: Ending) -> Verdict:
        detail = f"rank {rank} {ending.detail}" + (f", {self._place(ending)}" if ending.frames else "")
        if self.finish_line.is_crossed(rank):
            return Verdict("error", f"{detail}, after its training", ending.log)
        fits = any(fails.signature.is_crash(ending.code, self._line(ending)[1], ending.log) for fails in self.failures)
        return Verdict("reproduced" if fits else "error", detail, ending.log)

    def _hang(self, endings: Sequence[Ending], waiting: dict[int, Ending]) -> Verdict:
        training = self._still_training(endings)
        rank, ending = next(iter((training or waiting).items()))
        if ending.how == "stuck":  # only ever if `is_the_hang`
            return Verdict("reproduced", f"a hang: {self._whereabouts(endings)}", ending.log)
        where = self._whereabouts(endings) if training else f"after its training, {self._place(ending)}"
        return Verdict("error", f"rank {rank} {ending.detail} ({where})", ending.log)

    def verdict(self, endings: Sequence[Ending]) -> Verdict | None:
        """None if every rank that was waited for has reported. A death causes errors, and both cause hangs."""
        if deaths := [self._death(rank, each) for rank, each in enumerate(endings) if each.how == "died"]:
            return next((each for each in deaths if each.outcome == "error"), deaths[0])
        for rank, ending in enumerate(endings):
            if ending.how == "raised":
                return Verdict("error", f"rank {rank} {ending.detail}", ending.log)
        waiting = {rank: each for rank, each in enumerate(endings) if each.how in ("stuck", "hung")}
        return self._hang(endings, waiting) if waiting else None
