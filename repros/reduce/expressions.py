"""The source text of a value, a leaf or a call."""

from __future__ import annotations

import ast
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from repros.reduce.program import Code, Ref, Statement, Variable

Namer = Callable[[Ref], str]
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "matmul": "@", "pow": "**", "mod": "%"}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "and": "&", "or": "|"}
_SHORT = {"torch.nn.functional.": "F.", "torch.distributed.": "dist.", "torch.nn.": "nn."}


def text_of(value: Any, name: Namer) -> str:
    if isinstance(value, Ref):
        return name(value)
    if isinstance(value, Code):
        return value.text.format(*(text_of(each, name) for each in value.parts))
    if isinstance(value, list):
        return f"[{arguments(value, {}, name)}]"
    if isinstance(value, tuple):
        return f"({arguments(value, {}, name)}{',' * (len(value) == 1)})"
    if isinstance(value, slice):
        return f"slice({arguments((value.start, value.stop, value.step), {}, name)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return json.dumps(value) if isinstance(value, str) else "..." if value is Ellipsis else repr(value)


def arguments(args: Sequence[Any], kwargs: Mapping[str, Any], name: Namer) -> str:
    named = (f"{key}={text_of(value, name)}" for key, value in kwargs.items())
    return ", ".join([*(text_of(each, name) for each in args), *named])


def _operand(value: Any, name: Namer) -> str:
    text = text_of(value, name)
    is_compound = isinstance(ast.parse(text, mode="eval").body, ast.BinOp | ast.Compare | ast.IfExp | ast.UnaryOp)
    return f"({text})" if is_compound else text


def _index(value: Any, name: Namer) -> str:
    if not isinstance(value, slice):
        return text_of(value, name)
    parts = ["" if each is None else text_of(each, name) for each in (value.start, value.stop, value.step)]
    return ":".join(parts if parts[2] else parts[:2])


def _special(statement: Statement, name: Namer, may_assign: bool) -> str | None:
    """A method that people write as an operator."""
    first, *rest = statement.args
    method, source = statement.function.strip("_"), (statement.place or {}).get("source", "")
    if method in ("getitem", "setitem") and len(rest) == 1 + (method == "setitem"):
        index = rest[0] if isinstance(rest[0], tuple) and rest[0] else rest[:1]
        item = f"{_operand(first, name)}[{', '.join(_index(each, name) for each in index)}]"
        return item if method == "getitem" else f"{item} = {text_of(rest[1], name)}"
    if len(rest) != 1 or statement.kwargs:
        return None
    left, right = _operand(first, name), _operand(rest[0], name)
    if statement.writes:
        sign = _OPERATORS.get(method.removeprefix("i"))
        return f"{left} {sign}= {right}" if may_assign and sign and f"{sign}=" in source else None
    if method in _OPERATORS:
        return f"{left} {_OPERATORS[method]} {right}"
    return f"{right} {_OPERATORS[method[1:]]} {left}" if method[0] == "r" and method[1:] in _OPERATORS else None


def call(statement: Statement, name: Namer, may_assign: bool = False) -> str:
    """`may_assign` is false for a name from outside a function, which `+=` would make local."""
    function, args = statement.function, statement.args
    if not function:
        return text_of(args[0], name)
    if statement.form == "attribute":
        return f"{_operand(args[0], name)}.{function}"
    if statement.form == "assignment":
        return f"{_operand(args[0], name)}.{function} = {arguments(args[1:], {}, name)}"
    if statement.form == "method":
        plain = f"{_operand(args[0], name)}.{function}({arguments(args[1:], statement.kwargs, name)})"
        return _special(statement, name, may_assign) or plain
    long = next((each for each in _SHORT if function.startswith(each)), "")
    return f"{_SHORT.get(long, '')}{function.removeprefix(long)}({arguments(args, statement.kwargs, name)})"


def placement(variable: Variable) -> dict[str, Any]:
    dtype = {} if variable.dtype == "float32" else {"dtype": Code(f"torch.{variable.dtype}")}
    return dtype | ({} if variable.device == "cpu" else {"device": variable.device})


def leaf(variable: Variable, with_gradient: bool) -> str:
    """Where any values will do, they are random, and not negative unless the job's were."""
    shape, fill = variable.shape, variable.fill
    fill = fill or (() if variable.is_float else (1,) if variable.dtype == "bool" else (0,))
    fill = tuple(map(float if variable.is_float else int, dict.fromkeys(fill)))
    options = placement(variable)
    with_gradient &= variable.requires_grad and variable.is_float
    if len(fill) == 2 and variable.is_float:
        drawn = f"torch.empty({arguments(shape or [()], options, str)}).uniform_({arguments(fill, {}, str)})"
        return drawn + ".requires_grad_()" * with_gradient
    args: Sequence[Any] = shape or [()]
    if len(fill) == 2:
        function, args = "randint", [fill[0], fill[1] + 1, shape]
    elif not fill:
        function = "rand" if variable.extremes and min(variable.extremes) >= 0 else "randn"
    elif not (function := {(0,): "zeros", (1,): "ones"}.get(fill, "")):  # type: ignore[arg-type]
        function, args = "full", [shape, fill[0]]
    return f"torch.{function}({arguments(args, options | ({'requires_grad': True} if with_gradient else {}), str)})"
