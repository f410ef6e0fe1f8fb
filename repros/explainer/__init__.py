"""Watch a training run and name the line at fault. Importing this does not import torch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from repros.errors import NoAnswer
from repros.explainer.findings import Explanation
from repros.versions import OLDEST_TORCH_TO_EXPLAIN, within

__all__ = ["Explanation", "explain"]


def require_torch(version: str | None) -> None:
    if version is None or not within(version, since=OLDEST_TORCH_TO_EXPLAIN):
        raise NoAnswer(
            f"explain needs torch {OLDEST_TORCH_TO_EXPLAIN} or later, and this Python has {version or 'none'}. "
            "Run it in an environment with a newer torch."
        )


@contextlib.contextmanager
def explain(*, quiet: bool = False) -> Iterator[Explanation]:
    """Watch the forward and backward passes in this block, and print what went wrong on leaving it.

    Exceptions pass through unchanged. With `quiet`, nothing is printed: read the yielded `findings`.
    """
    import torch

    require_torch(torch.__version__)
    from repros.explainer.watch import watching

    explanation = Explanation()
    with watching(explanation):
        try:
            yield explanation
        finally:
            if not quiet:
                print(explanation, file=sys.stderr)
