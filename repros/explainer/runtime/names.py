"""Names for modules and tensors, from the modules that were seen built or called. Worked out once per finding.

Torch's ModuleTracker would slow every call of a module, and it adds hooks to the autograd graph.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from repros.explainer.findings import Place
from repros.explainer.runtime import sites
from repros.explainer.runtime.memory import Span, parts_of, unobserved
from repros.explainer.runtime.sites import Site, quoted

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
    kind = type(module).__name__
    path = next((path for path, each in _named_modules() if each is module), kind)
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
