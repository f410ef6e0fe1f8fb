"""Which Python and torch the cases run on."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from repros.suite import catalog


@dataclass
class Target:
    """xdist's controller chooses it once, and sends it to its workers."""

    device: str
    python: str = sys.executable
    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    label: str = ""
    rerun: str = "repros run"
    warnings: list[str] = field(default_factory=list)
    machine: dict[str, Any] | None = None


def choose_target(given: argparse.Namespace, stack: contextlib.ExitStack) -> Target:
    """Another release's environment stays in the cache for as long as `stack` is open."""
    if not given.repros_torch:
        return Target(given.repros_device)
    from repros.releases import matrix
    from repros.releases.environments import Environments, Options
    from repros.releases.subjects.cases import Cases

    environments = Environments(
        Options(
            given.repros_device, given.repros_with, given.repros_index, given.repros_pre, given.repros_torch_backend
        )
    )
    release = environments.one_torch(given.repros_torch)
    needs = Cases(catalog.select(candidates=given.repros_candidates)).needs
    built = stack.enter_context(environments.open(release, needs))
    label, rerun = matrix.label(environments, release), matrix.rerun_prefix(environments, release)
    return Target(built.device, str(built.executable), built.variables, label, rerun, list(built.warnings))
