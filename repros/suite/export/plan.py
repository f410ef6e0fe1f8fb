"""What one trial's script has to do, worked out from its signatures and from the case's code."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from repros.harness.setups import AS_REFERENCE, Setup

# The script trains once into each history, so this tells the case's own setup from the reference's.
IS_TRIAL, IS_REFERENCE = "run.history is run.actual", "run.history is not run.actual"


@lru_cache(256)
def members(text: str) -> frozenset[str]:
    """The names that the code takes from `run`."""
    attributes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
    return frozenset(node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "run")


@dataclass(frozen=True)
class Plan:
    setup: Setup
    code: str  # of the case, as far as the script needs it, without comments
    compares: bool  # the gradients of each step, with the reference's
    compares_updates: bool
    keeps_run: bool = False  # the case's code stays as it is, and gets a real Run
    # Only for a built-in case, whose tests show that they change no outcome: weights must be equal, the optimizer's
    # state is not compared, micro-batches have other numbers, and a checkpoint has no random state.
    takes_shortcuts: bool = False
    sides: tuple[str, ...] = ("trial", "reference")  # those that can reach the code at hand

    @property
    def setups(self) -> list[Setup]:
        """The one or two that the code at hand may run in."""
        setups = {"trial": self.setup, "reference": replace(self.setup, **AS_REFERENCE)}
        return [setups[side] for side in self.sides] if self.compares else [self.setup]

    @property
    def is_one_process(self) -> bool:
        return self.setup.ranks < 2

    @property
    def is_half(self) -> bool:
        return self.setup.dtype != "float32"

    @property
    def has_steps(self) -> bool:
        return self.uses("steps")

    @property
    def measures_updates(self) -> bool:
        """Whether the script keeps the initial weights, to measure a weight's error against its update."""
        return self.compares_updates and not self.takes_shortcuts

    @property
    def nn(self) -> str:
        return "nn" if self.mentions(r"(?<![.\w])nn\.") else "torch.nn"

    def uses(self, member: str) -> bool:
        """Whether the case may use that member of `Run`."""
        return self.keeps_run or member in members(self.code)

    def mentions(self, pattern: str) -> bool:
        return re.search(pattern, self.code) is not None
