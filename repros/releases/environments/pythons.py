"""The Pythons that an environment could be built on."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from repros.base.errors import WrongCall
from repros.releases.environments.uv import Uv

OLDEST = (3, 10)  # the harness's own minimum


@dataclass(frozen=True)
class Python:
    minor: tuple[int, int]
    request: str  # a path, or a version for uv to download

    def __str__(self) -> str:
        return f"Python {self.minor[0]}.{self.minor[1]}"


def _listed(uv: Uv, request: str) -> list[Python]:
    """Those installed before those that uv can download, and the nearest to the running version first."""
    printed = uv("python", "list", "--output-format", "json", request).splitlines()  # warnings among it
    found = [
        Python((each["version_parts"]["major"], each["version_parts"]["minor"]), each["path"] or each["version"])
        for each in json.loads(next(line for line in printed if line.startswith("[")))
    ]
    return sorted(found, key=lambda each: (not os.path.isabs(each.request), abs(each.minor[1] - sys.version_info[1])))


def candidates(uv: Uv) -> Iterator[Python]:
    """One per minor version."""
    seen = {running := sys.version_info[:2]}
    yield Python(running, sys.executable)  # usually enough, and then uv is not asked
    for python in _listed(uv, "cpython"):
        if python.minor >= OLDEST and python.minor not in seen:
            seen.add(python.minor)
            yield python


def requested(uv: Uv, request: str) -> Python:
    """The Python that `--python` names: a version such as 3.10, or an executable."""
    if version := re.fullmatch(r"(?:python)?(3\.\d+(\.\d+)?)", request):
        found = _listed(uv, f"cpython@{version[1]}")
    else:
        found = _listed(uv, os.path.abspath(path)) if (path := shutil.which(request)) else []
    if not found or found[0].minor < OLDEST:
        raise WrongCall(f"--python {request} is not a Python 3.10 or later. Give a version such as 3.11, or a path.")
    return found[0]
