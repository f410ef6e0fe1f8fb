"""Turn each `run.NAME` into a global of the script, under a name that hides none of the case's."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from repros.suite.catalog.source import defined_by
from repros.suite.export.editing import Code, Edit, rewritten
from repros.suite.export.plan import members

_PREFERRED = {"checkpoint": "checkpointed", "_batch": "batch_of", "number": "step", "step": "take_step"}


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias | ast.Name):
            names |= defined_by(node)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def choose_names(blocks: Sequence[str], taken: set[str], shared: frozenset[str]) -> dict[str, str]:
    """`taken` are the script's other globals. A local name is in the way only in a block that needs the global."""
    trees = [(members(text), ast.parse(text).body) for text in blocks]
    names = {}
    for member in sorted(set().union(*(needed for needed, _ in trees))):
        hiding = (each for needed, body in trees if member in needed & shared for each in body)
        functions = (each for each in hiding if isinstance(each, ast.FunctionDef | ast.ClassDef))
        avoided = taken.union(*(_bound(each) - {each.name} for each in functions))
        names[member] = _PREFERRED.get(member, member.lstrip("_"))
        while names[member] in avoided:
            names[member] += "_"
    return names


def _assigned(function: ast.FunctionDef) -> set[str]:
    targets = (node for node in ast.walk(function) if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store)
    return {node.attr for node in targets if ast.unparse(node.value) == "run"}


def with_names(text: str, names: Mapping[str, str], shared: frozenset[str]) -> str:
    """A function that assigns one of the `shared` members declares it global."""

    def rule(code: Code, node: ast.AST) -> Edit | None:
        match node:
            case ast.Attribute(ast.Name("run"), name):
                return code.replace(node, names[name])
            case ast.FunctionDef(body=body) if assigned := sorted(names[name] for name in _assigned(node) & shared):
                first, declaration = body[ast.get_docstring(node) is not None], f"global {', '.join(assigned)}"
                if code.of(first) != declaration:
                    start = code.span(first)[0]
                    return Edit(start, start, f"{declaration}\n{' ' * first.col_offset}")
        return None

    return rewritten(text, rule) if members(text) else text
