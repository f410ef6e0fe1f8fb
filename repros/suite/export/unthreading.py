"""Stop handing the `Run` from function to function: afterwards the code knows it only as the global name `run`.

That is done only where every use can be followed: the run is named `run`, is the first argument of the file's own
functions and classes, and is otherwise only kept in an attribute of `self`, or used for one of `MEMBERS`.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from repros.suite.catalog.source import defined_by, used_by
from repros.suite.export.editing import Code, Edit, rewritten

MEMBERS = frozenset(
    {"prepare", "steps", "batches", "micro_batches", "autocast", "checkpoint", "backward", "step", "save", "restart"}
    | {"load", "note", "setup", "device", "dtype", "models", "scaler", "shard", "shards", "steps_done"}
)


class CannotRewrite(Exception):
    """The script has to leave the case's code as it is."""


def pairs(statement: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment, with its value."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return list(zip(targets, values, strict=True))
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return []


def _is_name(node: ast.AST, name: str = "run") -> bool:
    return isinstance(node, ast.Name) and node.id == name


class _Calls:
    """Which of a file's callables take the run first."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.definitions = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef | ast.ClassDef)}
        self.calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]

    def parameters(self, callee: ast.expr) -> list[ast.arg]:
        """Those of the function or the constructor that it names, without `self`."""
        if ast.unparse(callee) == "super().__init__":
            owner = next(each for each in self.tree.body if callee in ast.walk(each))
            return self.parameters(owner.bases[0]) if isinstance(owner, ast.ClassDef) and owner.bases else []
        match self.definitions.get(ast.unparse(callee)):
            case ast.FunctionDef(args=arguments, decorator_list=decorators):
                return arguments.args if all(used_by(each) == {"torch"} for each in decorators) else []
            case ast.ClassDef(name=name, bases=bases, body=body, decorator_list=[]):
                for each in body:
                    if isinstance(each, ast.FunctionDef) and each.name == "__init__":
                        return each.args.args[1:]
                return self.parameters(bases[0]) if bases and not _is_name(bases[0], name) else []
        return []

    def _values(self, name: str) -> Iterator[ast.expr]:
        """What any parameter or variable of that name may hold. A value that is unknown is given as None."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Name(id=found, ctx=ast.Store()) if found == name:
                    yield ast.Constant(None)
                case ast.keyword(found, value) if found == name:
                    yield value
                case ast.arguments(args=parameters, defaults=defaults):
                    given = zip(parameters[::-1], defaults[::-1], strict=False)
                    yield from (value for each, value in given if each.arg == name)
                case ast.Call(callee, arguments):
                    given = zip(self.parameters(callee), arguments, strict=False)
                    yield from (value for each, value in given if each.arg == name)

    def _starts_with_run(self, callee: ast.expr) -> bool:
        return [each.arg for each in self.parameters(callee)[:1]] == ["run"]

    def takes_run(self, callee: ast.expr, seen: frozenset[str] = frozenset()) -> bool:
        match callee:
            case ast.Call(ast.Name("partial"), [function]):
                return self.takes_run(function, seen)
            case ast.Name(name) if name not in seen and (
                values := [v for v in self._values(name) if not _is_name(v, name)]
            ):
                answers = {self.takes_run(each, seen | {name}) for each in values}
                answers |= {self._starts_with_run(callee)} if name in self.definitions else set()
                if len(answers) > 1:
                    raise CannotRewrite
                return answers.pop()
        return self._starts_with_run(callee)

    def agree(self) -> bool:
        """Whether each parameter named `run` gets the run, and no other does."""
        first = {each for name in self.definitions for each in self.parameters(ast.Name(name))[:1]}
        named = {node for node in ast.walk(self.tree) if isinstance(node, ast.arg) and node.arg == "run"}
        return named <= first and all(
            [at for at, each in enumerate(call.args) if _is_name(each)] == [0] * self.takes_run(call.func)
            for call in self.calls
        )


def _owners(tree: ast.Module) -> set[ast.expr]:
    """The expressions of which one of `MEMBERS` is read."""
    reads = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
    return {node.value for node in reads if node.attr in MEMBERS}


def _aliases(tree: ast.Module) -> dict[str, str]:
    """The attributes of `self` that only ever hold `run` or its `checkpoint`, with what they hold."""
    values = {target: ast.unparse(value) for node in ast.walk(tree) for target, value in pairs(node)}
    held: dict[object, set[str]] = defaultdict(set)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name, context):
                held[name] |= set() if isinstance(context, ast.Load) else {values.get(node, "")}
            case ast.Attribute(_, "run") if node in _owners(tree):
                pass
            case ast.Attribute(owner, name) if not re.fullmatch(r"(self\.)?run|torch\b.*", ast.unparse(owner)):
                held[name].add("")
            case ast.Constant(name):  # as for getattr
                held[name].add("")
            case ast.ClassDef(body=body):
                for each in set().union(*map(defined_by, body)):
                    held[each].add("")
    return {str(name): min(each) for name, each in held.items() if each in ({"run"}, {"run.checkpoint"})}


@dataclass(frozen=True)
class _Unthread:
    aliases: dict[str, str]

    def _is_alias(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Attribute) or node.attr not in self.aliases:
            return False
        return node.attr == "run" or _is_name(node.value, "self")

    def _assignment(self, code: Code, node: ast.stmt) -> Edit | None:
        kept = [(target, value) for target, value in pairs(node) if not self._is_alias(target)]
        if len(kept) == len(pairs(node)):
            return None
        sides = (", ".join(map(code.of, side)) for side in zip(*kept, strict=True))
        return code.replace(node, " = ".join(sides) or "pass")

    def __call__(self, code: Code, node: ast.AST) -> Edit | None:
        match node, code.parents[node]:
            case ast.Assign() | ast.AnnAssign() as assignment, _:
                return self._assignment(code, assignment)
            case ast.Attribute(attr=name) as alias, _ if self._is_alias(alias):
                return code.replace(alias, self.aliases[name])
            case ast.arg("run") as parameter, _:
                return code.remove(parameter)
            case ast.Name("Run") as name, ast.List():  # Callable[[Run], ...]
                return code.remove(name)
        return None


def _without_argument(code: Code, node: ast.AST) -> Edit | None:
    is_first = isinstance(parent := code.parents[node], ast.Call) and parent.args[:1] == [node]
    return code.remove(node) if is_first and isinstance(node, ast.Name) and node.id == "run" else None


def _only_uses_members(tree: ast.Module) -> bool:
    owners = _owners(tree)
    is_plain = all(node in owners for node in ast.walk(tree) if _is_name(node))
    return is_plain and "Run" not in used_by(tree) and not any("run" in defined_by(each) for each in tree.body)


def unthreaded(blocks: Sequence[str], calls: Sequence[str]) -> list[str]:
    """`blocks` are top-level statements, and `calls` are those of the training functions."""
    tree = ast.parse("\n".join([*blocks, *calls]))
    if not _Calls(tree).agree():
        raise CannotRewrite
    rule = _Unthread(_aliases(tree))
    blocks = [rewritten(rewritten(text, _without_argument), rule) for text in blocks]
    if not _only_uses_members(ast.parse("\n".join(blocks))):
        raise CannotRewrite
    return blocks
