"""Names for modules and tensors, found by searching the heap. That is slow, and done once per finding."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from torch import nn

from repros.explainer.memory import Span, is_readable
from repros.explainer.sites import Site, quoted

_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


def _named_modules() -> Iterator[tuple[str, nn.Module]]:
    """Every live module by its path from its outermost parent, the largest model first."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    children = {id(child) for module in modules for child in module._modules.values()}
    trees = [list(root.named_modules()) for root in modules if id(root) not in children]
    for tree in sorted(trees, key=len, reverse=True):
        root = tree[0][1]
        if isinstance(root, nn.parallel.DistributedDataParallel) and len(tree) > 1:
            root, tree = root.module, list(root.module.named_modules())
        for path, module in tree:
            yield ".".join(filter(None, [type(root).__name__, path])), module


def module_name(module: nn.Module) -> str:
    kind = type(module).__name__
    path = next((path for path, each in _named_modules() if each is module), kind)
    return path if path == kind else f"{path} ({kind})"


def owner(span: Span | None) -> tuple[str, str] | None:
    """("parameter" or "buffer", its name), if `span` lies in one."""
    for path, module in _named_modules() if span else ():
        for kind, tensors in (("parameter", module._parameters), ("buffer", module._buffers)):
            for name, tensor in tensors.items():
                if span and tensor is not None and not isinstance(tensor, _LAZY) and is_readable(tensor):
                    other = Span(tensor)
                    if other.place[0] == span.place[0] and other.may_overlap(span):
                        return kind, f"{path}.{name}"
    return None


def place(site: Site | None, op: str | None = None) -> dict[str, Any] | None:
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
