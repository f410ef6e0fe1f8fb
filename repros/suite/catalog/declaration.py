"""Load a case file: whole, to run it, or only its `CASE`, which needs no torch."""

from __future__ import annotations

import ast
import linecache
import sys
import traceback
import types
from dataclasses import dataclass
from typing import Any

from repros.base.errors import WrongCall
from repros.harness.case import Case
from repros.suite.catalog.source import Source, defined_by, used_by


@dataclass(frozen=True)
class Placeholder:
    """Stands in for a function, class or import of the case file that was not run."""

    expression: str

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            f"CASE is read without running the rest of the file, so it cannot call {self.expression}(). "
            f"Pass {self.expression} or partial({self.expression}, ...) instead"
        )

    @property
    def __name__(self) -> str:
        """For Raises(SomeError, ...). A rank imports the file, and so matches by the class's true name."""
        return self.expression

    def __getattr__(self, name: str) -> Placeholder:
        if name.startswith("__"):
            raise AttributeError(name)
        return Placeholder(f"{self.expression}.{name}")

    def __repr__(self) -> str:
        return self.expression


def _is_cheap_to_import(module: str) -> bool:
    return module == "repros.harness" or module.partition(".")[0] in sys.stdlib_module_names


def _is_left_out(statement: ast.stmt) -> bool:
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            return True
        case ast.Import(names=names):
            return not all(_is_cheap_to_import(alias.name) for alias in names)
        case ast.ImportFrom(module=module):
            return not _is_cheap_to_import(module or "")
    return False


def _case_in(namespace: dict[str, Any], source: Source) -> Case:
    case = namespace.get("CASE")
    if not isinstance(case, Case):
        raise WrongCall(
            f"{source.path} has no `CASE = Case(...)`. `repros new NAME` writes a case file; "
            "to test a plain script, put `-- python SCRIPT` after `repros matrix` or `repros bisect`."
        )
    return case


def declared(source: Source) -> Case:
    """`CASE`, with a `Placeholder` in place of each function, from only the statements that it depends on."""
    namespace: dict[str, Any] = {}
    for statement in source.needed_for(["CASE"], lambda s: set() if _is_left_out(s) else used_by(s)):
        if _is_left_out(statement):
            namespace.update({name: Placeholder(name) for name in defined_by(statement)})
            continue
        try:
            exec(compile(ast.Module([statement], []), source.path, "exec"), namespace)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next((f.lineno for f in frames if f.filename == str(source.path)), statement.lineno)
            raise WrongCall(f"{source.path}, line {line}: {type(error).__name__}: {error}.") from None
    return _case_in(namespace, source)


def imported(source: Source) -> Case:
    """`CASE`, from running the whole file. As with a script, modules beside it can be imported."""
    module = types.ModuleType(f"repros_case_{source.path.stem}")
    module.__file__ = str(source.path)
    sys.modules[module.__name__] = module
    if str(source.path.parent) not in sys.path:
        sys.path.append(str(source.path.parent))
    # Tracebacks then quote the text as we decoded it.
    linecache.cache[module.__file__] = (0, None, source.text.splitlines(True), module.__file__)
    exec(compile(source.tree, source.path, "exec"), vars(module))
    return _case_in(vars(module), source)
