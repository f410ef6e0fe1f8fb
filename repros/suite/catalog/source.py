"""A Python file as top-level statements, and which of them a name depends on."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from repros.base import files
from repros.base.errors import WrongCall

SIZE_LIMIT = files.MIB
DEPTH_LIMIT = 200  # whatever walks the tree then stays within Python's limit on recursion


def _too_deep(path: Path, where: str) -> WrongCall:
    return WrongCall(
        f"{path} has an expression or a block{where} that is too deep or too large: the limit is {DEPTH_LIMIT} levels, "
        "and each operator in a row is one. Split it into several statements."
    )


def _check_depth(path: Path, statement: ast.stmt) -> None:
    level: list[ast.AST] = [statement]
    for _ in range(DEPTH_LIMIT):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return
    raise _too_deep(path, f" at line {getattr(level[0], 'lineno', statement.lineno)}")


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    tree: ast.Module

    @classmethod
    def read(cls, path: Path) -> Source:
        try:
            text = decode_source(files.read_bytes(path, SIZE_LIMIT))  # as Python itself reads a module
        except (SyntaxError, UnicodeError, LookupError):
            raise WrongCall(f"Python cannot decode {path}. Save it as UTF-8.") from None
        return cls.parse(path, text)

    @classmethod
    def parse(cls, path: Path, text: str) -> Source:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(text, path, "exec", dont_inherit=True)  # in Python 3.10, only this counts the depth
            tree = ast.parse(text, str(path))
        except (SyntaxError, ValueError) as error:
            raise WrongCall(f"{path} is not valid Python: {error}. Fix that line.") from None
        except (RecursionError, MemoryError):
            raise _too_deep(path, "") from None
        for statement in tree.body:
            _check_depth(path, statement)
        return cls(path, text, tree)

    def needed_for(self, names: Iterable[str], uses: Callable[[ast.stmt], set[str]] | None = None) -> list[ast.stmt]:
        """The statements that define `names` and everything that those use, in the file's order."""
        definers: dict[str, set[ast.stmt]] = defaultdict(set)
        for statement in self.tree.body:
            for name in defined_by(statement):
                definers[name].add(statement)
        wanted, kept = list(names), set[ast.stmt]()
        for name in wanted:
            for statement in definers.pop(name, set()) - kept:
                kept.add(statement)
                wanted += (uses or used_by)(statement)
        return [statement for statement in self.tree.body if statement in kept]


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
