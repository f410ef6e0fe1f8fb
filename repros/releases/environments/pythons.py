"""The Pythons that an environment could be built on."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from repros.base.errors import WrongCall
from repros.releases.environments.uv import Uv

OLDEST = (3, 10)  # the harness's own minimum


@dataclass(frozen=True)
class Python:
    minor: tuple[int, int]
    request: str  # a path, or a version for uv to download

    def __str__(self) -> str:
        return f"Python {self.minor[0]}.{self.minor[1]}"


def _from_pyenv() -> Iterator[Python]:
    """uv sees only pyenv's shims, which refuse to run any version but the selected one."""
    root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for path in sorted(root.glob("versions/*/bin/python"), reverse=True):
        if version := re.fullmatch(r"3\.(\d+)\.\d+", path.parent.parent.name):
            yield Python((3, int(version[1])), str(path))


def _known(uv: Uv) -> Iterator[Python]:
    running = sys.version_info[:2]
    yield Python(running, sys.executable)  # usually enough, and then uv is not asked
    installed = list(_from_pyenv())
    downloads: list[Python] = []
    printed = uv("python", "list", "--output-format", "json").splitlines()  # warnings among it
    for entry in json.loads(next(line for line in printed if line.startswith("["))):
        usual = entry["implementation"] == "cpython" and entry["variant"] == "default"
        if usual and (version := re.fullmatch(r"3\.(\d+)\.\d+", entry["version"])):
            python = Python((3, int(version[1])), entry["path"] or f"3.{version[1]}")
            (installed if entry["path"] else downloads).append(python)
    for group in (installed, downloads):
        yield from sorted(group, key=lambda python: abs(python.minor[1] - running[1]))


def candidates(uv: Uv) -> Iterator[Python]:
    """One per minor version: the running one, those installed, then those that uv can download."""
    seen = set()
    for python in _known(uv):
        if python.minor >= OLDEST and python.minor not in seen:
            seen.add(python.minor)
            yield python


def requested(uv: Uv, request: str) -> Python:
    """The Python that `--python` names: a version such as 3.10, or an executable."""
    if version := re.fullmatch(r"(?:python)?3\.(\d+)(\.\d+)?", request):
        minor = (3, int(version[1]))
        found = next((python for python in candidates(uv) if python.minor == minor), None)
        if found and version[2]:
            exact = (each for each in _from_pyenv() if Path(each.request).parent.parent.name == request)
            found = next(exact, Python(minor, request))
    elif path := shutil.which(request):
        output = subprocess.run([path, "-V"], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
        version = re.match(r"Python 3\.(\d+)", output)
        found = Python((3, int(version[1])), os.path.abspath(path)) if version else None
    else:
        found = None
    if found is None or found.minor < OLDEST:
        raise WrongCall(f"--python {request} is not a Python 3.10 or later. Give a version such as 3.11, or a path.")
    return found
