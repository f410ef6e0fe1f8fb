"""What a subject may have read: environment variables and nearby files. A change to them rules out resuming."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from repros.releases.environments.cache import digest

MOST_FILES = 20_000  # the nearest, so that a data set does not take minutes
# These differ from one terminal or command to the next, and say nothing to a program that is not interactive.
_INCIDENTAL = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|(FORCE_|NO_)COLOR|COLORTERM|TERM(_\w+)?|(SSH|TMUX|VSCODE|XDG_SESSION)(_\w+)?"
    r"|STY|WINDOWID|GPG_TTY|PYTEST_CURRENT_TEST"
)


def _is_searched(folder: os.DirEntry[str]) -> bool:
    is_generated = folder.name.startswith(".") or folder.name in ("__pycache__", "repros-store")
    return not is_generated and not os.path.exists(os.path.join(folder.path, "pyvenv.cfg"))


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
                elif entry.is_dir() and _is_searched(entry):
                    folders.append(entry.path)


def snapshot(paths: Collection[Path], output: Path | None) -> dict[str, str | None]:
    """A stamp for each input that changes when it does. It is None for our own output, which does not count."""
    stamps: dict[str, str | None] = {  # digests, since a value may be a secret
        f"the variable {name}": digest(value) for name, value in os.environ.items() if not _INCIDENTAL.fullmatch(name)
    }
    for path in itertools.islice(_files_beside(paths), MOST_FILES):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            is_printed_to = any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
            stamps[path] = None if is_printed_to else f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return stamps | ({os.path.abspath(output): None} if output else {})


def first_change(earlier: Mapping[str, str | None], now: Mapping[str, str | None]) -> str | None:
    pairs = {name: {earlier.get(name, ""), now.get(name, "")} for name in [*earlier, *now]}
    return next((name for name, stamps in pairs.items() if len(stamps) > 1 and None not in stamps), None)
