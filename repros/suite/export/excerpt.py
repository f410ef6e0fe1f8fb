"""Copy the part of a source file that some names need, comments included, with this package's code inlined."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from repros.base.errors import WrongCall
from repros.suite.catalog.source import Source, defined_by, used_by
from repros.suite.export.editing import Code, Edit, lines_of, rewritten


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
    left_out: list[tuple[str, str]] = field(default_factory=list)  # modules and names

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
                    self.left_out.append((module, alias.name))
            else:
                raise WrongCall(f"Cannot inline `{ast.unparse(statement)}`. Write `from repros... import NAME`.")

    def _imported(self) -> Iterator[tuple[str, str, str, str]]:
        """Each import's module and text, the name that it binds, and the dotted name of what that is."""
        for module, aliases in self.imports.items():
            for alias in aliases:
                path, _, name = alias.partition(" as ")
                top = path.partition(".")[0]
                yield module, alias, name or top, f"{module}.{path if name else top}".lstrip(".")

    def origins(self) -> dict[str, str]:
        """Each global name, with the import or the file that it comes from."""
        defined = {name: str(block.path) for block in self.blocks for name in defined_by(block.statement)}
        return defined | {name: origin for _, _, name, origin in self._imported()}

    def add_imports(self, other: Excerpt) -> None:
        """Those whose names it does not have yet."""
        known = self.origins()
        for module, alias, name, _ in other._imported():
            if name not in known or "." in alias:
                self.imports.setdefault(module, set()).add(alias)

    def renamed(self, names: set[str]) -> Excerpt:
        """With an underscore after each of these global names."""

        def rule(code: Code, node: ast.AST) -> Edit | None:
            match node:
                case ast.Name(name, ast.Load()) if name in names:
                    return code.replace(node, f"{name}_")
            return None

        if not names:
            return self
        definition, result = rf"(?m)^(def |class |)({'|'.join(names)})\b", Excerpt()
        for module, alias, name, _ in self._imported():
            result.imports.setdefault(module, set()).add(f"{alias.split()[0]} as {name}_" if name in names else alias)
        for block in self.blocks:
            text = re.sub(definition, r"\1\2_", rewritten(block.text, rule))
            result.blocks.append(Block(block.path, ast.parse(text).body[0], text))
        return result

    def import_lines(self) -> list[str]:
        plain = [f"import {name}" for name in sorted(self.imports.get("", ()))]
        return plain + [f"from {m} import {', '.join(sorted(names))}" for m, names in sorted(self.imports.items()) if m]
