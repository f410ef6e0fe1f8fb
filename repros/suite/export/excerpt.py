"""Copy the part of a source file that some names need, comments included, with this package's code inlined."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from repros.base.errors import WrongCall
from repros.suite.catalog.source import Source, defined_by, used_by
from repros.suite.export.editing import lines_of


@cache
def module_source(name: str) -> Source:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise WrongCall(f"The case imports {name}, which does not exist. Fix that import.")
    return Source.read(Path(spec.origin))


@lru_cache(1024)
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


@dataclass
class Excerpt:
    """Without `follows_imports`, what a file imports from this package is left out."""

    follows_imports: bool = True
    imports: dict[str, set[str]] = field(default_factory=dict)  # by module; "" holds plain imports
    blocks: list[Block] = field(default_factory=list)

    def add(self, source: Source, names: Iterable[str]) -> None:
        wanted = set(names)
        statements = source.needed_for(wanted, _uses)
        wanted = wanted.union(*map(_uses, statements))
        lines = source.text.split("\n")
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement, wanted)
                continue
            code = (re.sub("  # type: ignore[^\"']*$", "", lines[at]) for at in lines_of(statement))
            if (block := Block(source.path, statement, "\n".join(code))) not in self.blocks:
                self.blocks.append(block)

    def _add_import(self, statement: ast.Import | ast.ImportFrom, wanted: set[str]) -> None:
        module = statement.module or "" if isinstance(statement, ast.ImportFrom) else ""
        for alias in (alias for alias in statement.names if defined_by(alias) & wanted):
            if (module or alias.name).partition(".")[0] != "repros":
                self.imports.setdefault(module, set()).add(ast.unparse(alias))
            elif module and not alias.asname:
                if self.follows_imports:
                    self.add(module_source(module), [alias.name])
            else:
                raise WrongCall(f"Cannot inline `{ast.unparse(statement)}`. Write `from repros... import NAME`.")

    def imported(self) -> list[str]:
        """The names that the imports bind, once for each module that they come from."""
        bound = ({alias.split()[-1].partition(".")[0] for alias in aliases} for aliases in self.imports.values())
        return [name for names in bound for name in names]

    def import_lines(self) -> list[str]:
        plain = [f"import {name}" for name in sorted(self.imports.get("", ()))]
        return plain + [f"from {m} import {', '.join(sorted(names))}" for m, names in sorted(self.imports.items()) if m]
