"""A trial, the unit that gets a verdict."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from repros.harness.case import Case, Training, Variant
from repros.harness.setups import Setup

CASES = Path(__file__).resolve().parents[2] / "cases"


@dataclass(frozen=True)
class Trial:
    """One variant in one setup."""

    path: Path
    case: Case
    variant: Variant
    setup: Setup

    @property
    def id(self) -> str:
        return f"{self.variant.role}-{self.variant.name}-{self.setup.id}"

    @property
    def name(self) -> str:
        """As its result is named."""
        return f"{self.case.name}:{self.variant.name} [{self.setup.id}]"

    @property
    def reference(self) -> Training:
        return self.variant.reference or self.case.reference

    @property
    def compares_buffers(self) -> bool:
        return self.case.compare_buffers if self.variant.compare_buffers is None else self.variant.compare_buffers

    @property
    def is_built_in(self) -> bool:
        return self.path.parent == CASES

    @property
    def compiles(self) -> bool:
        return self.setup.compile != "none"

    @property
    def libraries(self) -> list[str]:
        """The modules to import ahead of the training."""
        return [package.module for package in self.variant.needs if package.module]
