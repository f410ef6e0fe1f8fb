"""Check what an environment really imports, from the caller's side. `inside` is the other."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repros.base import interpreters, processes

_SECONDS = 600
_EXECUTABLE_STACK = (
    "its wheel asks for an executable stack, which glibc 2.41 and later refuse. "
    "Use an older system such as Ubuntu 24.04, or set GLIBC_TUNABLES=glibc.rtld.execstack=2"
)


def look_inside(python: Path, variables: Mapping[str, str], how: str, pins: Sequence[str]) -> dict[str, Any]:
    """What `inside` printed. It has a "problem" if the environment cannot be used."""
    done = processes.run(
        [*interpreters.command(python, "repros.releases.inside.import_check"), how, *pins], variables, _SECONDS
    )
    if done.code is None:
        return {"problem": f"importing it took over {_SECONDS} s"}
    try:
        found: dict[str, Any] = json.loads([line for line in done.output.splitlines() if line.startswith('{"')][-1])
    except (IndexError, ValueError):
        return {"problem": f"importing it crashed ({done.code}): {done.output[-500:]}"}
    if "cannot enable executable stack" in found.get("problem", ""):
        return {"problem": f"{_EXECUTABLE_STACK} ({found['problem']})"}
    return found
