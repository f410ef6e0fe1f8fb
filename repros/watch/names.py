"""Names for modules and tensors. A search visits every live module, so it is for findings, and not for each step.

Torch's ModuleTracker would slow every call of a module, and it adds hooks to the autograd graph.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from repros.watch import compat, modules
from repros.watch.graph import leaves_from
from repros.watch.memory import Span, key_of, parts_of, unobserved
from repros.watch.sites import Site

_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_CONTAINERS, _MOST_ITEMS = (list, tuple, dict, OrderedDict), 256
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_KERNELS_GET_COPIES = not compat.torch_since("2.5")  # seen in 2.1 and 2.2, and not in 2.5


def _trees(since: int = -1) -> list[list[tuple[str, nn.Module]]]:
    """Of each outermost module, the largest first."""
    trees, inner = [], set[int]()
    for module in reversed(modules.seen.newest(lambda known: known.order > since)):  # parents mostly come first
        if id(module) not in inner and (tree := modules.tree(module)):
            trees.append(tree)
            inner.update(id(each) for _, each in tree[1:])
    return sorted((tree for tree in reversed(trees) if id(tree[0][1]) not in inner), key=len, reverse=True)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and torch.compile."""
    inner = modules.held_by(module, "module" if isinstance(module, _WRAPPERS) else "_orig_mod")
    return module if inner is None else unwrapped(inner)


def model_trees() -> Iterator[list[tuple[str, nn.Module]]]:
    """The named modules of each live model, the largest first, without the wrappers of DDP and torch.compile."""
    for tree in _trees():
        yield tree if (model := unwrapped(tree[0][1])) is tree[0][1] else modules.tree(model)


def _named_modules(since: int = -1) -> Iterator[tuple[str, nn.Module]]:
    """Each by its path from its outermost parent, the largest model first."""
    for tree in _trees(since):
        root = tree[0][1]
        if isinstance(root, nn.parallel.DistributedDataParallel) and len(tree) > 1:
            root, tree = root.module, modules.tree(root.module)
        for path, module in tree:
            yield ".".join(filter(None, [type(root).__name__, path])), module


def module_paths() -> dict[int, str]:
    """By their ids."""
    return {id(module): path for path, module in reversed(list(_named_modules()))}


def path_of(module: nn.Module) -> str:
    return next((path for path, each in _named_modules() if each is module), type(module).__name__)


def owner_of(span: Span) -> tuple[str, str] | None:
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


class NamedParameter(NamedTuple):
    name: str
    parameter: Tensor
    module: nn.Module
    added: Site | None  # the line that put it, or its layer, into the model


def _added_at(module: nn.Module, name: str) -> Site | None:
    return known.added_at.get(name) if (known := modules.seen.get(module)) else None


def line_that_added(layer: nn.Module) -> Site | None:
    """To its parent."""
    children = ((parent, *each) for _, parent in _named_modules() for each in parent._modules.items())
    return next((_added_at(parent, name) for parent, name, child in children if child is layer), None)


def named_parameters(since: int = -1) -> dict[int, NamedParameter]:
    """By their ids: those of every live module, or of the modules that are newer than a `module_mark`."""
    named = list(_named_modules(since))
    added = {id(child): _added_at(parent, name) for _, parent in named for name, child in parent._modules.items()}
    found: dict[int, NamedParameter] = {}
    for path, module in named:
        is_layer = type(module).__module__.startswith("torch.")  # its parameters were added by the line that built it
        for name, parameter in module._parameters.items():
            if parameter is not None:
                own, layers = _added_at(module, name), added.get(id(module))
                site = (layers or own) if is_layer else (own or layers)
                found.setdefault(id(parameter), NamedParameter(f"{path}.{name}", parameter, module, site))
    return found


def _tensors_in(value: object, name: str, depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    if issubclass(type(value), Tensor):
        yield name, value  # type: ignore[misc]
    elif issubclass(type(value), nn.Module):
        yield from ((f"{name}.{path}", each) for path, each in modules.parameters_in(value))  # type: ignore[arg-type]
    elif depth and isinstance(value, list | tuple | dict) and type(value) in _CONTAINERS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, each in itertools.islice(items, _MOST_ITEMS):
            yield from _tensors_in(each, f"{name}[{key if type(key) in (int, str) else ...!r}]", depth - 1)


def _leaf_behind(tensor: Tensor) -> Tensor | None:
    if isinstance(tensor, _LAZY) or not tensor.requires_grad:
        return None
    leaves = [tensor] if tensor.is_leaf else leaves_from([tensor])
    return leaves[0] if len(leaves) == 1 and leaves[0].numel() == tensor.numel() else None


def unregistered(since: int = -1) -> dict[int, str]:
    """By their ids, the names of leaves that a module holds, and `parameters()` does not give.

    They are in a plain list, say, or the module holds only what `to` or `view` has made of them.
    """
    found, registered = dict[int, str](), set[int]()
    for path, module in _named_modules(since):
        if "." not in path:  # the next model
            registered = {id(each) for _, each in modules.parameters_in(module)}
        attributes = {name: each for name, each in vars(module).items() if name not in modules.TABLES}
        for name, value in (attributes | module._buffers).items():
            for own, tensor in _tensors_in(value, f"{path}.{name}"):
                if (leaf := _leaf_behind(tensor)) is not None and id(leaf) not in registered:
                    found.setdefault(id(leaf), own)
    return found


def names_of(ids: Collection[int | None]) -> list[str]:
    """Of parameters, in the model's order. One that is in no module has none."""
    return [each.name for key, each in named_parameters().items() if key in ids] if ids else []


def full_names(kind: str, names: Mapping[int, str]) -> dict[int, str]:
    """From parameters' names in a module of that class, by their ids. One that is in no known module keeps that."""
    known = named_parameters()
    return {key: known[key].name if key in known else f"{kind}.{name}" for key, name in names.items()}


def buffers_by_key(since: int = -1) -> dict[int, tuple[nn.Module, str]]:
    """Each one's module and attribute, by its storage's key. `since` is as for `named_parameters`."""
    owned = ((module, name, each) for _, module in _named_modules(since) for name, each in module._buffers.items())
    return {key_of(each): (module, name) for module, name, each in owned if type(each) is Tensor}


class ParameterIds:
    """Which parameter a kernel has been given. In old releases it gets a new, plain Python object for every tensor."""

    def __init__(self) -> None:
        self._by_address: dict[int, int] = {}
        self._modules = -1

    def of(self, tensor: Tensor) -> int | None:
        if isinstance(tensor, nn.Parameter):
            return id(tensor)
        if not _KERNELS_GET_COPIES:
            return None
        if self._modules != len(modules.seen):
            self._modules = len(modules.seen)
            with torch._C.DisableTorchFunction():
                self._by_address = {each.parameter._cdata: key for key, each in named_parameters().items()}
        return self._by_address.get(tensor._cdata)
