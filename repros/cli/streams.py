"""Standard output and error, for whoever writes to them: we, rich or typer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TextIO

from repros.base.text import inert


class Stream:
    """No line is a command to GitHub, wherever it was wrapped. A full disk does not end the work, and sets `error`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    @contextlib.contextmanager
    def _error_kept(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the reader has seen enough
            raise
        except OSError as error:
            self.error = error

    @property
    def buffer(self) -> Stream:
        """For bytes, such as a script's, which pass unchanged."""
        return self

    def write(self, text: str | bytes) -> int:
        with self._error_kept():
            self._stream.buffer.write(text) if isinstance(text, bytes) else self._stream.write(inert(text))
        return len(text)

    def flush(self) -> None:
        with self._error_kept():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
