"""Copy the part of a source file that some names need, comments included, with this package's code inlined."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from repros.base.errors import WrongCall
from repros.suite.catalog.source import Source, defined_by, used_by


def lines_of(statement: ast.stmt) -> range:
    """Indices into the file's lines, decorators included."""
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return range(first - 1, statement.end_lineno or first)


@cache
def module_source(name: str) -> Source:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise WrongCall(f"The case imports {name}, which does not exist. Fix that import.")
    return Source.read(Path(spec.origin))


@cache
def _uses(statement: ast.stmt) -> set[str]:
    """The names that a statement may take from its file, which leaves out a function's own arguments."""
    if isinstance(statement, ast.ClassDef):
        parts = [*statement.bases, *statement.keywords, *statement.decorator_list]
        return {name for part in parts for name in used_by(part)}.union(*map(_uses, statement.body))
    if isinstance(statement, ast.FunctionDef):
        arguments = {node.arg for node in ast.walk(statement.args) if isinstance(node, ast.arg)}
        return used_by(statement) - arguments | used_by(statement.args)
    return used_by(statement)


@dataclass(frozen=True)
class Block:
    """One top-level statement."""

    path: Path
    statement: ast.stmt = field(compare=False)
    text: str


def renamed(text: str, names: Mapping[str, str]) -> str:
    """The code with `names` replaced. If it holds any of them, it is unparsed and so loses its comments."""
    tree, is_changed = ast.parse(text), False
    for node in ast.walk(tree):
        for slot in ("id", "name", "arg"):
            if isinstance(node, ast.Name | ast.FunctionDef | ast.ClassDef | ast.arg) and vars(node).get(slot) in names:
                setattr(node, slot, names[getattr(node, slot)])
                is_changed = True
    return ast.unparse(tree) if is_changed else text


@dataclass
class Excerpt:
    """`read` gives the source of a module of this package. `given` names need no definition."""

    read: Callable[[str], Source] = module_source
    given: frozenset[str] = frozenset()
    imports: dict[str, set[str]] = field(default_factory=dict)  # by module; "" holds plain imports
    blocks: list[Block] = field(default_factory=list)

    def add(self, source: Source, names: Iterable[str]) -> None:
        wanted = set(names)
        statements = source.needed_for(wanted, _uses)
        wanted = wanted.union(*map(_uses, statements)) - self.given
        lines = source.text.split("\n")
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement, wanted)
                continue
            if taken := defined_by(statement) & self.given:
                raise WrongCall(f"The script needs the name {min(taken)} for itself. Rename it in the case file.")
            code = (re.sub("  # type: ignore[^\"']*$", "", lines[at]) for at in lines_of(statement))
            if (block := Block(source.path, statement, "\n".join(code))) not in self.blocks:
                self.blocks.append(block)

    def _add_import(self, statement: ast.Import | ast.ImportFrom, wanted: set[str]) -> None:
        module = statement.module or "" if isinstance(statement, ast.ImportFrom) else ""
        for alias in (alias for alias in statement.names if defined_by(alias) & wanted):
            if (module or alias.name).partition(".")[0] != "repros":
                self.imports.setdefault(module, set()).add(ast.unparse(alias))
            elif module and not alias.asname:
                self.add(self.read(module), [alias.name])
            else:
                raise WrongCall(f"Cannot inline `{ast.unparse(statement)}`. Write `from repros... import NAME`.")

    def import_lines(self) -> list[str]:
        plain = [f"import {name}" for name in sorted(self.imports.get("", ()))]
        return plain + [f"from {m} import {', '.join(sorted(names))}" for m, names in sorted(self.imports.items()) if m]
