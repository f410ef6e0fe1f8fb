"""How many bytes a collective sends to each rank of its group, and how many it expects from each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from repros.watch.operators import tensors_in

Shares = int | list[int] | None  # the same for every rank, or one for each


def bytes_in(tensors: Any) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in([tensors]))


def _divided(tensors: Any, size: int, splits: list[int] | None = None) -> Shares:
    """A list has a tensor for each rank. Anything else is split by rows."""
    if splits:
        shares = [bytes_in(tensors) * each // max(sum(splits), 1) for each in splits]
    elif isinstance(tensors, list):
        shares = list(map(bytes_in, tensors))
    else:
        return bytes_in(tensors) // size
    return None if len(shares) != size else shares if len(set(shares)) > 1 else shares[0]


def shares_of(operator: str, family: str, arguments: Mapping[str, Any], size: int) -> tuple[Shares, Shares]:
    """What is sent, and what is expected. `arguments` are in the schema's order, where outputs come before inputs."""
    first, second, *_ = arguments.values()

    def one_for_each(tensors: Any) -> Shares:
        is_nested = operator in ("c10d::allgather_", "c10d::reduce_scatter_") and len(tensors) == 1
        return _divided(tensors[0], size) if is_nested else bytes_in(tensors) // size

    match family:
        case "send":
            return bytes_in(first), None
        case "recv":
            return None, bytes_in(first)
        case "gather":
            return bytes_in(second), None
        case "scatter":
            return None, bytes_in(first)
        case "all_gather":
            return bytes_in(second), one_for_each(first)
        case "reduce_scatter":
            return one_for_each(second), bytes_in(first)
        case "all_to_all":
            sent = _divided(second, size, arguments.get("input_split_sizes"))
            return sent, _divided(first, size, arguments.get("output_split_sizes"))
    return None, None
