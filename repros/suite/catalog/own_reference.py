"""Refuse a fix that would be compared with itself, however its call is spelled. None of the case's code runs."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

from repros.base.errors import WrongCall
from repros.harness.setups import AS_REFERENCE
from repros.suite.catalog.declaration import Placeholder
from repros.suite.catalog.source import Source, used_by
from repros.suite.catalog.trial import Trial

_Function = ast.FunctionDef | ast.Lambda


def _statements(function: _Function) -> list[ast.stmt]:
    if isinstance(function, ast.Lambda):
        return [ast.Return(function.body)]
    return function.body[ast.get_docstring(function) is not None :]


class _Calls:
    """Each method gives a value that is equal for two functions or calls that must do the same."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._functions = {each.name: each for each in source.tree.body if isinstance(each, ast.FunctionDef)}

    def _definition(self, value: object) -> _Function | None:
        if isinstance(value, FunctionType) and not value.__closure__:
            for node in (each for each in ast.walk(self._source.tree) if isinstance(each, ast.Lambda)):
                if value.__code__ in compile(ast.Expression(node), self._source.path, "eval").co_consts:
                    return node
        found = self._functions.get(value.expression) if isinstance(value, Placeholder) else None
        return None if found is None or found.decorator_list else found

    def _value(self, node: ast.expr, arguments: Mapping[str, object]) -> object:
        if isinstance(node, ast.Name) and node.id in arguments:
            return arguments[node.id]
        with contextlib.suppress(ValueError):
            return ast.literal_eval(node)
        used = {name: self.meaning(arguments[name]) for name in used_by(node) & arguments.keys()}
        return (ast.unparse(node), used) if used else Placeholder(ast.unparse(node))

    def meaning(self, value: object) -> object:
        if isinstance(value, partial):
            return self.meaning(value.func), value.args, value.keywords
        if function := self._definition(value):
            if isinstance(value, FunctionType) and function.args.defaults:  # a loop may have set them
                return value
            names = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
            defaults = filter(None, [*function.args.defaults, *function.args.kw_defaults])
            return names, [ast.dump(each) for each in (*defaults, *_statements(function))]
        return value

    def _bound(self, function: _Function, args: Sequence[object], keywords: Mapping[str, object]) -> dict[str, Any]:
        own, make = function.args, inspect.Parameter
        positional = [*own.posonlyargs, *own.args]
        defaults = [*[None] * (len(positional) - len(own.defaults)), *own.defaults, *own.kw_defaults]
        kinds = [*[make.POSITIONAL_OR_KEYWORD] * len(positional), *[make.KEYWORD_ONLY] * len(own.kwonlyargs)]
        parameters = [
            make(each.arg, kind, default=self._value(default, {}) if default else make.empty)
            for each, kind, default in zip([*positional, *own.kwonlyargs], kinds, defaults, strict=True)
        ]
        bound = inspect.Signature(parameters).bind(*args, **keywords)
        bound.apply_defaults()
        return bound.arguments

    def call(self, value: object, args: Sequence[object], keywords: Mapping[str, object]) -> object:
        if isinstance(value, partial):
            return self.call(value.func, [*value.args, *args], {**value.keywords, **keywords})
        function = self._definition(value)
        if not function or function.args.vararg or function.args.kwarg or self.meaning(value) is value:
            return value, list(args), keywords
        arguments = self._bound(function, args, keywords)
        match _statements(function):
            case [ast.Expr(ast.Call() as inner) | ast.Return(ast.Call() as inner)]:  # it only hands its work on
                passed = {each.arg or "**": self._value(each.value, arguments) for each in inner.keywords}
                given = [self._value(each, arguments) for each in inner.args]
                return self.call(self._value(inner.func, arguments), given, passed)
        return self.meaning(value), {name: self.meaning(each) for name, each in arguments.items()}


def check(source: Source, trial: Trial) -> None:
    """Under DDP, a checkpoint or a compiler the same function is a true reference, since that runs without them."""
    if trial.variant.role != "fix" or trial.setup != replace(trial.setup, **AS_REFERENCE):
        return
    calls, run = _Calls(source), [Placeholder("run")]
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # a wrong call is for the run to report
        if calls.call(trial.variant.train, run, {}) == calls.call(trial.reference, run, {}):
            raise WrongCall(
                f"{source.path}: the fix {trial.variant.name} is its own reference, so in {trial.setup.id} it could "
                "never fail. Give reference= a function that does the same mathematics in another way."
            )
