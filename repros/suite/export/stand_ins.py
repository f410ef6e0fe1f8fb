"""The methods of `Run` that a script still calls after inlining, as functions for its one setup."""

from __future__ import annotations

import ast
import re
from functools import cache

from repros.suite.export.check import Check, indented
from repros.suite.export.excerpt import module_source
from repros.suite.export.inlining import inlined
from repros.suite.export.plan import members


@cache
def _methods() -> dict[str, str]:
    """Without `self`, annotations and docstrings."""
    (run,) = (
        each for each in ast.parse(module_source("repros.harness.run").text).body if isinstance(each, ast.ClassDef)
    )
    methods = {}
    for method in (each for each in run.body if isinstance(each, ast.FunctionDef)):
        del method.args.args[0], method.body[: ast.get_docstring(method) is not None]
        method.returns = None
        for argument in (each for each in ast.walk(method.args) if isinstance(each, ast.arg)):
            argument.annotation = None
        methods[method.name] = re.sub(r"\bself\.", "run.", ast.unparse(method)).replace("'", '"')
    return methods


def stand_ins(code: str, check: Check) -> dict[str, str]:
    """Each function that `code` leads to, by its name in `Run`."""
    plan, available, found = check.plan, dict(_methods()), dict[str, str]()
    if plan.compares:
        available["steps"] = check.steps()
    if not plan.has_steps:
        head, kept, *rest = available["prepare"].split("\n")
        available["prepare"] = "\n".join([head, kept, *indented(check.keep_initial()), *rest])
    wanted = sorted(members(code))
    for name in wanted:
        if name in available and name not in found:
            found[name] = inlined(available[name], plan)
            wanted += sorted(members(found[name]))
    return {name: found[name] for name in available if name in found}
