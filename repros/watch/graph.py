"""Walk an autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from repros.base.messages import FREED
from repros.watch.sites import Site

next_node_number = torch._C._autograd._get_sequence_nr
MADE_IN_BACKWARD = "repros.backward"  # in a node's metadata: the line of the backward that made it
_EDGES = "repros.edges"
_SAFE_DEPTH = 4_000  # nodes. About five times as many overflow a stack of 8 MB
_looked_at = 0  # nodes, since autograd last held no saved tensor


def _make_safe_to_free(nodes: list[Any]) -> None:
    """Torch frees a graph in a loop, but by recursion wherever Python has looked at a node, as we must.

    Python limits the depth to which it frees dictionaries and tuples. So each node is made to hold its inputs in those.
    """
    while nodes:
        if (node := nodes.pop()) is not None and _EDGES not in (metadata := node.metadata):
            edges = metadata[_EDGES] = node.next_functions
            nodes += [parent for parent, _ in edges]


def graphs_were_freed() -> None:
    global _looked_at
    _looked_at = 0


def history_of(tensor: Tensor) -> Any:
    """Its `grad_fn`. Ask for that nowhere else."""
    global _looked_at
    try:
        if (node := tensor.grad_fn) is not None:
            _looked_at += 1
            if _looked_at > _SAFE_DEPTH:
                _make_safe_to_free([node])
    except RuntimeError:  # a view made under no_grad whose base has changed since
        return None
    return node


def nodes_from(roots: Iterable[Any], stop_at: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Each node that `roots` (tensors, gradient edges or nodes) reach, without going past one to `stop_at`."""
    first = [history_of(root) if isinstance(root, Tensor) else getattr(root, "node", root) for root in roots]
    pending, seen = list(first), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if len(seen) == _SAFE_DEPTH:
                _make_safe_to_free(first)
            if not stop_at(node):
                pending += [parent for parent, _ in node.next_functions]
            yield node


def current_node_name() -> str | None:
    node = torch._C._current_autograd_node()
    return node.name() if node else None


def in_function_forward() -> bool:
    """Of a custom Function, or its `setup_context`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_custom_function(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made it, or None."""
    return getattr(node, "_forward_cls", None)


def is_reentrant_checkpoint(node: Any) -> bool:
    return function_of(node) is CheckpointFunction


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient `node` accumulates, if that is what it does."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def leaves_from(roots: Iterable[Any]) -> list[Tensor]:
    return [leaf for node in nodes_from(roots) if (leaf := leaf_of(node)) is not None]


def first_uses(roots: Iterable[Any]) -> dict[int, int]:
    """By the id of each leaf that `roots` reach, the number of the first node that was made from it."""
    found: dict[int, int] = {}
    for node in sorted((each for each in nodes_from(roots) if each.next_functions), key=number_of):
        for parent, _ in node.next_functions:
            if (leaf := leaf_of(parent)) is not None:
                found.setdefault(id(leaf), number_of(node))
    return found


def is_freed(node: Any) -> bool:
    """Call it under `Watch.substituting({})`, which stops whatever is still saved from being unpacked."""
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            try:
                getattr(node, name)
            except (RuntimeError, KeyError) as error:
                if FREED in str(error):
                    return True
    return False


def has_history(tensor: Tensor) -> bool:
    try:
        return not tensor.is_leaf
    except RuntimeError:  # as in `history_of`
        return False


def number_of(node: Any) -> int:
    """Each thread numbers its nodes in the order in which it makes them."""
    number: int = node._sequence_nr()
    return number


def was_made_since(tensor: Tensor, node_number: int) -> bool:
    node = history_of(tensor)
    return node is not None and node_number <= number_of(node) < next_node_number()  # a higher is another thread's


def mark_new_nodes(
    roots: Sequence[Any], incoming: Sequence[Any], gradients: Sequence[Any] | None, site: Site | None
) -> None:
    """After a backward with create_graph. A device's thread has given its nodes numbers that the forward's have too."""
    old = set(nodes_from([*roots, *incoming]))
    results = gradients or [leaf.grad for node in old if (leaf := leaf_of(node)) is not None]
    for node in nodes_from(results, stop_at=old.__contains__):
        if node not in old:
            node.metadata.setdefault(MADE_IN_BACKWARD, site)
