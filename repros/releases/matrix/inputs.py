"""What a subject may have read, as far as can be known: the variables, and the files beside it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from repros.releases.environments.cache import digest

MOST_FILES = 20_000  # the nearest, so that a data set does not take minutes
# These differ from one terminal or command to the next, and say nothing to a program that is not interactive.
_INCIDENTAL = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|(FORCE_|NO_)COLOR|COLORTERM|TERM(_\w+)?|(SSH|TMUX|VSCODE|XDG_SESSION)(_\w+)?"
    r"|STY|WINDOWID|GPG_TTY|PYTEST_CURRENT_TEST"
)


def _is_entered(folder: os.DirEntry[str]) -> bool:
    is_tools = folder.name.startswith(".") or folder.name in ("__pycache__", "repros-store")
    return not is_tools and not os.path.exists(os.path.join(folder.path, "pyvenv.cfg"))


def _files_beside(paths: Collection[Path]) -> Iterator[str]:
    """Those named, then those in a named folder or a program's, the nearest first."""
    yield from (os.path.abspath(path) for path in sorted(paths) if path.is_file())
    programs = [
        path for path in paths if path.is_file() and (path.suffix in (".py", ".sh") or os.access(path, os.X_OK))
    ]
    folders = deque(sorted({os.path.abspath(path.parent if path in programs else path) for path in paths}))
    seen: set[str] = set()
    while folders and len(seen) < MOST_FILES:
        if (real := os.path.realpath(folder := folders.popleft())) in seen:
            continue
        seen.add(real)
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(itertools.islice(entries, MOST_FILES), key=lambda entry: entry.name):
                if entry.is_file():
                    yield entry.path
                elif entry.is_dir() and _is_entered(entry):
                    folders.append(entry.path)


def _is_printed_to(status: os.stat_result) -> bool:
    return any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))


@dataclass(frozen=True)
class Inputs:
    variables: dict[str, str]  # digests, since a value may be a secret
    files: dict[str, str]
    outputs: list[str]  # our own files among them, which change without mattering

    @classmethod
    def now(cls, paths: Collection[Path], output: Path | None) -> Inputs:
        variables = {name: digest(value) for name, value in os.environ.items() if not _INCIDENTAL.fullmatch(name)}
        stamps, outputs = {}, [os.path.abspath(output)] if output else []
        for path in itertools.islice(_files_beside(paths), MOST_FILES):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                stamps[path] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                if _is_printed_to(status):
                    outputs.append(path)
        return cls(variables, stamps, outputs)

    def change_since(self, earlier: Inputs) -> str | None:
        for name in sorted(self.variables.keys() | earlier.variables.keys()):
            if self.variables.get(name) != earlier.variables.get(name):
                return f"the variable {name}"
        for path in sorted((self.files.keys() | earlier.files.keys()) - {*self.outputs, *earlier.outputs}):
            if self.files.get(path) != earlier.files.get(path):
                return path
        return None
