"""A Python file as top-level statements, and which of them a name depends on."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from repros.base import files
from repros.base.errors import WrongCall

SIZE_LIMIT = files.MIB


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    tree: ast.Module

    @classmethod
    def read(cls, path: Path) -> Source:
        try:
            text = decode_source(files.read_bytes(path, SIZE_LIMIT))  # as Python itself reads a module
        except (SyntaxError, UnicodeDecodeError):
            raise WrongCall(f"Python cannot decode {path}. Save it as UTF-8.") from None
        return cls.parse(path, text)

    @classmethod
    def parse(cls, path: Path, text: str) -> Source:
        try:
            return cls(path, text, ast.parse(text, str(path)))
        except (SyntaxError, ValueError) as error:
            raise WrongCall(f"{path} is not valid Python: {error}. Fix that line.") from None

    def needed_for(self, names: Iterable[str], uses: Callable[[ast.stmt], set[str]] | None = None) -> list[ast.stmt]:
        """The statements that define `names` and everything that those use, in the file's order."""
        wanted, defined = set(names), {statement: defined_by(statement) for statement in self.tree.body}
        while True:
            kept = [statement for statement, own in defined.items() if own & wanted]
            more = {name for statement in kept for name in (uses or used_by)(statement)} - wanted
            if not more:
                return kept
            wanted |= more


def defined_by(statement: ast.AST) -> set[str]:
    """The global names that a top-level statement binds or changes."""
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.alias(name=name, asname=asname):
            return {(asname or name).partition(".")[0]}
        case ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.Expr(ast.Call(func=ast.Attribute(value=owner))):  # VARIANTS.append(...)
            return used_by(owner)
        case ast.Attribute(value=owner, ctx=ast.Store()) | ast.Subscript(value=owner, ctx=ast.Store()):
            return used_by(owner)
        case ast.expr() if not isinstance(statement, ast.Tuple | ast.List | ast.Starred):
            return set()
    return {name for child in ast.iter_child_nodes(statement) for name in defined_by(child)}


def used_by(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
