"""The unit that gets a verdict."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from repros.harness.case import Case, Training, Variant
from repros.harness.setups import Setup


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
    def reference(self) -> Training:
        return self.variant.reference or self.case.reference
