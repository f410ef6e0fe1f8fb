"""The source of one of the job's `autograd.Function`s, with what it needs from its module."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from repros.reduce.inside.spelling import OPTION
from repros.reduce.inside.tensors import Unwritable

_ALWAYS_THERE = "torch", "F", "nn", "dist", "math", "Function"  # a script imports these if it uses them


def _tree(definition: Any) -> ast.Module:
    """Without its comments, docstrings and annotations, and any text that may be a path."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
    except (OSError, TypeError, SyntaxError):
        raise Unwritable from None
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) and node.body[1:]:
            del node.body[0]
        if isinstance(node, ast.Assert):
            node.msg = None
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and not OPTION.fullmatch(node.value):
            node.value = "..."
        if not isinstance(node, ast.AnnAssign):
            vars(node).update(dict.fromkeys({"annotation", "returns"} & vars(node).keys()))
    return tree


def _needed(name: str, value: Any, seen: set[str]) -> Iterator[str]:
    if type(value) in (bool, int, float):
        yield f"{name} = {value}"
    elif inspect.ismodule(value) and value.__name__.partition(".")[0] == "torch":
        yield f"import {value.__name__} as {name}"
    elif not (inspect.isfunction(value) or inspect.isclass(value)) or value.__name__ != name:
        raise Unwritable
    elif value.__module__.partition(".")[0] in ("torch", "math"):
        yield f"from {value.__module__} import {name}"
    else:
        yield from _parts(value, seen)


def _parts(definition: Any, seen: set[str]) -> Iterator[str]:
    tree, known = _tree(definition), getattr(inspect.getmodule(definition), "__dict__", {})
    seen.add(definition.__name__)
    own = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
    for name in (each.id for each in names if each.id in known and each.id not in own):
        if name not in seen:
            seen.add(name)
            yield from _needed(name, known[name], seen)
    yield ast.unparse(tree).replace(":\n\n", ":\n")


@functools.cache
def source_of(function: type) -> str:
    """Raises `Unwritable` if it needs more than torch, numbers and functions like itself."""
    return "\n\n\n".join(_parts(function, set(_ALWAYS_THERE)))
