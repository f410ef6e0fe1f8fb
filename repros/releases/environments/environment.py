"""One built environment, and how to run a program in it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    path: Path
    device: str
    builds: dict[str, str] = field(default_factory=dict)
    python: str = ""
    commit: str = ""  # torch's
    distributions: dict[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    @property
    def executable(self) -> Path:
        return self.path / "bin" / "python"

    @property
    def variables(self) -> dict[str, str]:
        """The caller's, with this environment first on PATH and no way back to the caller's packages."""
        variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")}
        own = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
        path = [folder for folder in os.get_exec_path() if Path(folder) != own]
        variables |= {"PATH": os.pathsep.join([str(self.path / "bin"), *path]), "VIRTUAL_ENV": str(self.path)}
        variables |= {"PYTHONNOUSERSITE": "1", "REPROS_DEVICE": self.device}
        return variables | ({"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {})
