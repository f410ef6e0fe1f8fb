"""Leave out of `Run` and its subclasses what one exported trial never reaches."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from types import SimpleNamespace

from repros.harness.setups import Setup
from repros.suite.catalog.source import Source, used_by
from repros.suite.export.excerpt import lines_of


def _is_never_taken(node: ast.AST, setup: Setup) -> bool:
    """Whether it is an `if` on the setup alone, and false in this one."""
    if not isinstance(node, ast.If) or node.orelse or used_by(node.test) != {"self"}:
        return False
    if not _attributes([node.test], setup) <= {"setup", *vars(setup)}:
        return False
    return not eval(ast.unparse(node.test), {"self": SimpleNamespace(setup=setup)})


def _attributes(nodes: Iterable[ast.AST], setup: Setup) -> set[str]:
    """The names of the attributes that the code can reach."""
    names = set()
    for node in nodes:
        if not _is_never_taken(node, setup):
            names |= _attributes(ast.iter_child_nodes(node), setup)
            names |= {node.attr} if isinstance(node, ast.Attribute) else set()
    return names


def _methods(source: Source) -> Iterator[ast.FunctionDef]:
    classes = (statement for statement in source.tree.body if isinstance(statement, ast.ClassDef))
    return (member for each in classes for member in each.body if isinstance(member, ast.FunctionDef))


def methods_reached(sources: Iterable[Source], callers: str, setup: Setup) -> set[str]:
    """The names of the methods in `sources` that the code `callers` may lead to."""
    methods = [method for source in sources for method in _methods(source)]
    reached = {"__init__"} | _attributes([ast.parse(callers)], setup)
    while more := _attributes((each for each in methods if each.name in reached), setup) - reached:
        reached |= more
    return reached


@cache
def trimmed(source: Source, reached: frozenset[str], setup: Setup) -> Source:
    """The source without unreached methods, the branches that `setup` never takes, and the methods' docstrings."""
    lines = source.text.split("\n")
    dropped: set[int] = set()
    for node in ast.walk(source.tree):
        if isinstance(node, ast.If) and _is_never_taken(node, setup):
            dropped.update(lines_of(node))
    for method in _methods(source):
        if method.name not in reached:
            dropped.update(lines_of(method), [lines_of(method).start - 1])
        elif ast.get_docstring(method):
            dropped.update(lines_of(method.body[0]))
    return Source.parse(source.path, "\n".join(line for at, line in enumerate(lines) if at not in dropped))
