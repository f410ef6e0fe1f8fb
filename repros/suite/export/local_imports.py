"""Refuse to export code that imports a local file, which the script would not include."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from repros.base.errors import WrongCall
from repros.harness.case import Package
from repros.suite.catalog.source import Source, defined_by, used_by

_Import = ast.Import | ast.ImportFrom


def _imports(source: Source, copied: Sequence[ast.stmt], wanted: set[str]) -> Iterator[tuple[_Import, str]]:
    """The imports that the script needs, each with its module. An unused one counts, for its side effects."""
    named = used_by(source.tree)
    nested = [node for statement in copied for node in ast.walk(statement)]
    for node in [*source.tree.body, *nested]:
        for alias in node.names if isinstance(node, _Import) else ():
            if node in nested or defined_by(alias) & wanted or not defined_by(alias) & named:
                if isinstance(node, ast.ImportFrom):
                    yield node, "." * node.level + (node.module or "")
                elif isinstance(node, ast.Import):
                    yield node, alias.name


def _is_local(top: str, source: Source) -> bool:
    folder = source.path.parent
    elsewhere = [each for each in sys.path if Path(each).resolve() not in (folder, Path.cwd())]
    if top in sys.stdlib_module_names or PathFinder.find_spec(top, elsewhere):
        return False
    return "sys.path" in source.text or PathFinder.find_spec(top, [str(folder)]) is not None


def check(source: Source, copied: Sequence[ast.stmt], names: set[str], needs: Sequence[Package]) -> None:
    """`copied` are the statements of the case file that go into the script, to define `names`."""
    wanted = names.union(*map(used_by, copied))
    declared = {"torch", *((each.module or each.name.replace("-", "_")).partition(".")[0] for each in needs)}
    for node, module in _imports(source, copied, wanted):
        top, where = module.partition(".")[0], f"{source.path}, line {node.lineno}: cannot export `{ast.unparse(node)}`"
        if top == "repros":
            if node not in source.tree.body:
                raise WrongCall(f"{where}, as only imports at the top of the file are inlined. Move it there.")
        elif not top or (top not in declared and _is_local(top, source)):
            raise WrongCall(
                f"{where}, as the script would need that file beside it. Copy what the case uses into the case file, "
                "or if it is a package that readers can install, name it in the variant's needs=[Package(...)]."
            )
        elif node.names[0].name == "*":
            raise WrongCall(f"{where}, as it hides which names the script needs. Import them by name.")
