"""Calls to uv."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from repros.errors import NoAnswer
from repros.releases.index_settings import redacted

# These would choose an index, an environment or versions behind our back.
_OVERRIDDEN = (
    "UV_INDEX_URL UV_EXTRA_INDEX_URL UV_INDEX UV_FIND_LINKS UV_PYTHON UV_SYSTEM_PYTHON UV_EXCLUDE_NEWER UV_NO_CACHE "
    "UV_CONSTRAINT UV_OVERRIDE UV_TORCH_BACKEND UV_LINK_MODE VIRTUAL_ENV CONDA_PREFIX PYTHONPATH PYTHONHOME"
)


class Untestable(NoAnswer):
    """One release cannot be tested here. Others still may be."""


@dataclass(frozen=True)
class Uv:
    cache: Path
    indexes: Sequence[str] = ()

    def __call__(self, *arguments: str | Path, stdin: str = "") -> str:
        variables = {name: value for name, value in os.environ.items() if name not in _OVERRIDDEN.split()}
        variables |= {"UV_CACHE_DIR": str(self.cache), "NO_COLOR": "1"}
        if self.indexes:  # not on the command line, where other users could read their passwords
            variables["UV_DEFAULT_INDEX"] = self.indexes[-1]
            variables |= {"UV_INDEX": " ".join(self.indexes[:-1])} if self.indexes[:-1] else {}
        self.cache.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(
            [find_uv_bin(), *arguments],
            input=stdin,
            env=variables,
            cwd=self.cache.parent,  # away from the user's project and its pins
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            raise Untestable(redacted(" ".join(done.stderr.split()))[-1500:] or f"uv exited with {done.returncode}")
        return done.stdout
