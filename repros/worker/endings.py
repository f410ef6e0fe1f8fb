"""The verdict on a trial in which a rank hung or died."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repros.execution.processes import Ending
from repros.harness.case import Fails
from repros.judging.verdict import Verdict


@dataclass(frozen=True)
class Endings:
    path: Path  # of the case file
    text: str
    failures: Sequence[Fails]

    def _line(self, ending: Ending) -> tuple[int, str]:
        """The innermost one of the case file, with its number."""
        name, lines = str(self.path).encode("ascii", "backslashreplace").decode(), self.text.split("\n")
        number = next((line for file, line in ending.frames if file == name and 0 < line <= len(lines)), 0)
        return number, lines[number - 1].strip() if number else ""

    def _place(self, ending: Ending) -> str:
        number, line = self._line(ending)
        return f"in line {number}, `{line}`" if number else "outside the case file"

    def is_the_hang(self, endings: Sequence[Ending]) -> bool:
        if any(each.how == "finished" and each.value.evidence.raised for each in endings):
            return False
        waits = {rank: None if each.how == "finished" else self._line(each)[1] for rank, each in enumerate(endings)}
        return any(fails.signature.is_hang(waits) for fails in self.failures)

    def _is_the_crash(self, ending: Ending) -> bool:
        line = self._line(ending)[1]
        return any(fails.signature.is_crash(ending.code, line, ending.log) for fails in self.failures)

    def _whereabouts(self, endings: Sequence[Ending]) -> str:
        places = ("has finished" if each.how == "finished" else f"is {self._place(each)}" for each in endings)
        return "; ".join(f"rank {rank} {place}" for rank, place in enumerate(places))

    def verdict(self, endings: Sequence[Ending]) -> Verdict | None:
        """None if every rank that was waited for has reported."""
        for how in ("died", "raised", "stuck", "hung"):  # the earlier ones cause the later ones
            lost = [(rank, each) for rank, each in enumerate(endings) if each.how == how]
            if not lost:
                continue
            if how == "stuck":  # only ever if `is_the_hang`
                return Verdict("reproduced", f"a hang: {self._whereabouts(endings)}", lost[0][1].log)
            unforeseen = [(rank, each) for rank, each in lost if how != "died" or not self._is_the_crash(each)]
            rank, ending = (unforeseen or lost)[0]
            detail = f"rank {rank} {ending.detail}"
            if how == "hung":
                detail += f" ({self._whereabouts(endings)})"
            elif ending.frames:
                detail += f", {self._place(ending)}"
            return Verdict("error" if unforeseen else "reproduced", detail, ending.log)
        return None
