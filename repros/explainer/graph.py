"""Walk an autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_from(roots: Iterable[Any], stop_at: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Each node that `roots` (tensors, gradient edges or nodes) reach, without going past one to `stop_at`."""
    pending = [root.grad_fn if isinstance(root, Tensor) else getattr(root, "node", root) for root in roots]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if not stop_at(node):
                pending += [parent for parent, _ in node.next_functions]
            yield node
