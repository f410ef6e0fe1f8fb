"""What a comparison has found, as its JSON file has it and as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from repros.base.places import Place, located, place_rows, row
from repros.base.text import count, listed, printable
from repros.compare.recording import COMPILED

PHASES = {
    "start": "in the first weights",
    "data": "in the data",
    "forward": "in the forward",
    "backward": "in the backward",
    "collective": "in a collective",
    "update": "in the update",
}


@dataclass
class Difference:
    step: int
    rank: int
    phase: str
    error: float  # relative, in the L2 norm
    rounding: float  # the largest error that came before, or that a nudge made here
    parameters: list[str]  # whose gradients or values differ in that step
    places: list[Place]  # each with its role
    details: dict[str, str] = field(default_factory=dict)  # further rows of the text

    @property
    def where(self) -> str:
        return PHASES[self.phase]

    @property
    def when(self) -> str:
        return f"in step {self.step}{f' on rank {self.rank}' * bool(self.rank)}, {self.where}"

    @property
    def is_in_compiled_code(self) -> bool:
        return any(each.get("op") == COMPILED for each in self.places)

    def brief(self) -> str:
        """On one line, for a table or a bug report."""
        return f"{self.when}, at {located(self.places[0])}" if self.places else self.when

    def rows(self) -> Iterator[str]:
        roles = {each["role"] for each in self.places}
        for place in self.places:
            is_only = place["role"] == "first" and "second" not in roles
            yield from place_rows("at" if is_only else place["role"], place, 0)
        yield from (row(label, text) for label, text in self.details.items())
        yield from [row("parameters", listed(self.parameters))] if self.parameters else []


@dataclass
class Result:
    status: str  # same, rounding, differs or error
    sides: list[str]
    steps: int = 0  # that were compared
    difference: Difference | None = None
    began: Difference | None = None  # with `rounding`: the first place where they are not the same
    rounding: float = 0.0  # the largest error of one stage
    drift: float = 0.0  # how far apart the last weights are
    repeats: bool | None = None  # whether the job gave the same results twice, if that was tried
    error: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return {"differs": 1, "error": 3}.get(self.status, 0)

    def headline(self) -> str:
        both, steps = " and ".join(self.sides), count(self.steps, "step")
        if self.error:
            return self.error
        if self.difference and self.repeats is False:
            return f"The job does not repeat itself. Two runs of it part {self.difference.when}."
        if self.difference:
            return f"{both} part {self.difference.when}."
        if self.began:
            return (
                f"{both} differ only by rounding in {steps}: by at most {self.rounding:.1e} in one stage, "
                f"and by {self.drift:.1e} in the last weights. That began {self.began.when}."
            )
        return f"{both} are the same in {steps}, bit for bit."

    def __str__(self) -> str:
        lines = [f"{self.status}: {self.headline()}"]
        if difference := self.difference:
            lines += difference.rows()
            lines.append(row("error", f"{difference.error:.2g}, where rounding made {difference.rounding:.1g}"))
        elif self.began:
            lines += self.began.rows()
        lines += [textwrap.fill(f"Note: {each}", 114, subsequent_indent=" " * 6) for each in self.notes]
        return printable("\n".join(lines))
