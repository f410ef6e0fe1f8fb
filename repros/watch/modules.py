"""The modules that were seen built or called. Torch's own walks of a model hash each module, so none is used."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from repros.watch.weak import Ref, WeakMap

TABLES = "_modules", "_parameters", "_buffers"
_latest = 0


def _next_order() -> int:
    global _latest
    _latest += 1
    return _latest


@dataclass(slots=True)
class Known:
    reference: Ref[nn.Module]
    order: int = field(default_factory=_next_order)  # when it was first seen, or last got a child
    was_called: bool = False
    added_at: dict[str, Any] = field(default_factory=dict)  # the line that gave it each child and parameter


seen: WeakMap[nn.Module, Known] = WeakMap()


def remember(module: nn.Module) -> Known:
    return seen.get(module) or seen.put(module, Known(Ref(module)))


def reference_to(module: nn.Module) -> Ref[nn.Module]:
    """Always the same one, so that it can be a key."""
    return remember(module).reference


def got_a_child(module: nn.Module) -> Known:
    known = seen.put(module, remember(module))
    known.order = _next_order()
    return known


def module_mark() -> int:
    """A module that is first seen, or gets a child, from now on has a higher order."""
    return _latest


def held_by(module: nn.Module, name: str) -> Any:
    """Its child, parameter or buffer of that name, without going through a `__getattr__` of the user's."""
    tables = (vars(module).get(table, {}) for table in TABLES)
    return next((table[name] for table in tables if name in table), None)


def tree(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """As `named_modules`. A module whose `__init__` has not run yet is left out."""
    found: dict[int, tuple[str, nn.Module]] = {}
    pending: list[tuple[str, Any]] = [("", root)]
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in found and "_modules" in vars(module):
            found[id(module)] = path, module
            pending += [(f"{path}.{name}" if path else name, each) for name, each in module._modules.items()][::-1]
    return list(found.values())


def own_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Without those of its children."""
    return [(name, each) for name, each in vars(module).get("_parameters", {}).items() if each is not None]


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Its own parameters and buffers."""
    buffers = vars(module).get("_buffers", {}).items()
    return own_parameters(module) + [(name, each) for name, each in buffers if each is not None]


def parameters_in(root: nn.Module) -> list[tuple[str, Tensor]]:
    """As `named_parameters`, with a shared parameter under each of its names."""
    own = ((path, *each) for path, module in tree(root) for each in module._parameters.items())
    return [(f"{path}.{name}" if path else name, each) for path, name, each in own if each is not None]
