"""Read users' files within a size limit, and write files atomically."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

from repros.base.errors import WrongCall

MIB = 1 << 20
FORMAT = 1


def decode(data: bytes) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes. A stray byte costs one character, and leaves the rest intact."""
    return data.decode(json.detect_encoding(data), errors="replace")


def read_stream(stream: BinaryIO, name: str, limit: int) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise WrongCall(f"{name} is over the limit of {limit // MIB} MiB. Pass a smaller part of it.")
    return data


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path), limit)
    except OSError as error:
        raise WrongCall(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def tail(path: Path, limit: int) -> str:
    """The last `limit` bytes of a log."""
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - limit))
        return stream.read(limit).decode(errors="replace")


def _temporary(path: Path) -> Path:
    return path.with_name(f".repros-{uuid.uuid4().hex}.tmp")


def check_writable(*paths: Path | None, inputs: Collection[str | Path] = ()) -> None:
    """Refuse an output path that is bad, or names one of `inputs`, now and not after the work."""
    for path in filter(None, paths):
        try:
            if path.exists() and not path.is_file():
                raise WrongCall(f"Cannot write {path}: it is not a regular file. Name a file.")
            if path.exists() and not os.access(path, os.W_OK):
                raise WrongCall(f"Cannot write {path}: it is read-only. Choose another path.")
            temporary = _temporary(path.resolve())
            temporary.touch()
            temporary.unlink()
        except OSError as error:
            raise WrongCall(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
        if path.is_file() and any(os.path.isfile(each) and path.samefile(each) for each in inputs):
            raise WrongCall(f"Writing {path} would overwrite an input of this command. Choose another path.")


def write_text(path: Path, text: str) -> None:
    target = path.resolve()  # replace what a link points at, not the link
    temporary = _temporary(target)
    try:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
        temporary.replace(target)
    except OSError as error:
        raise WrongCall(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **fields}, indent=1) + "\n")
