"""Names for modules and tensors, from the modules that were seen built or called. Worked out once per finding.

Torch's ModuleTracker would slow every call of a module, and it adds hooks to the autograd graph.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from repros.explainer.findings import Place
from repros.watch import sites
from repros.watch.memory import Span, key_of, parts_of, unobserved
from repros.watch.sites import Site, quoted

_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


def _named_modules() -> Iterator[tuple[str, nn.Module]]:
    """Each by its path from its outermost parent, the largest model first."""
    modules = [each for reference in sites.modules.valuerefs() if (each := reference()) is not None]
    trees = [list(module.named_modules()) for module in modules if "_modules" in vars(module)]
    inner = {id(module) for tree in trees for _, module in tree[1:]}
    trees = [tree for tree in trees if id(tree[0][1]) not in inner]
    for tree in sorted(trees, key=len, reverse=True):
        root = tree[0][1]
        if isinstance(root, nn.parallel.DistributedDataParallel) and len(tree) > 1:
            root, tree = root.module, list(root.module.named_modules())
        for path, module in tree:
            yield ".".join(filter(None, [type(root).__name__, path])), module


def module_name(module: nn.Module) -> str:
    kind, path = type(module).__name__, path_of(module)
    return path if path == kind else f"{path} ({kind})"


def owner(span: Span) -> tuple[str, str] | None:
    """("parameter" or "buffer", its name), if `span` lies in one."""
    for path, module in _named_modules():
        for kind, tensors in (("parameter", module._parameters), ("buffer", module._buffers)):
            for name, tensor in tensors.items():
                if tensor is not None and not isinstance(tensor, _LAZY):
                    with unobserved():
                        spans = [Span(part) for part in parts_of(tensor)]
                    if any(other.key == span.key and other.may_overlap(span) for other in spans):
                        return kind, f"{path}.{name}"
    return None


class Named(NamedTuple):
    name: str
    parameter: Tensor
    module: nn.Module
    added: Site | None  # the line that put it, or its layer, into the model


def parameters() -> dict[int, Named]:
    """Those of every live module, by their ids."""
    modules = list(_named_modules())
    added = {
        id(child): sites.addition(parent, name) for _, parent in modules for name, child in parent._modules.items()
    }
    found: dict[int, Named] = {}
    for path, module in modules:
        is_layer = type(module).__module__.startswith("torch.")  # its parameters were added by the line that built it
        for name, parameter in module._parameters.items():
            if parameter is not None:
                own, layers = sites.addition(module, name), added.get(id(module))
                site = (layers or own) if is_layer else (own or layers)
                found.setdefault(id(parameter), Named(f"{path}.{name}", parameter, module, site))
    return found


def of_parameters(ids: Collection[int | None]) -> list[str]:
    """In the model's order. One that is in no module has none."""
    return [each.name for key, each in parameters().items() if key in ids] if ids else []


def buffers() -> dict[int, tuple[nn.Module, str]]:
    """Each one's module and attribute, by its storage's key."""
    owned = ((module, name, each) for _, module in _named_modules() for name, each in module._buffers.items())
    return {key_of(each): (module, name) for module, name, each in owned if type(each) is Tensor}


def held_by(module: nn.Module, name: str) -> Any:
    """Its child, parameter or buffer of that name, without going through a `__getattr__` of the user's."""
    tables = (vars(module).get(table, {}) for table in ("_modules", "_parameters", "_buffers"))
    return next((table[name] for table in tables if name in table), None)


def path_of(module: nn.Module) -> str:
    return next((path for path, each in _named_modules() if each is module), type(module).__name__)


def listed(names: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def place(site: Site | None, op: str | None = None) -> Place | None:
    """A site as a finding holds it, or None where there is no line to give."""
    if site is None or not site.file:
        return None
    module = site.module() if site.module else None
    extra = {
        "op": op,
        "module": None if module is None else module_name(module),
        "inside": site.inside and quoted(*site.inside),
    }
    return quoted(site.file, site.line) | {name: value for name, value in extra.items() if value}
