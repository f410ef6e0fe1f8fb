"""Stop handing the `Run` from function to function: afterwards the code knows it only as the global name `run`."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from repros.base.errors import WrongCall
from repros.suite.catalog.source import used_by
from repros.suite.export.editing import Code, Edit, rewritten

_TELLING = frozenset({"prepare", "batches", "micro_batches", "checkpoint", "autocast", "setup"})  # members of Run


def pairs(statement: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment, with its value."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return list(zip(targets, values, strict=True))
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return []


def _parameters(node: ast.AST, names: Collection[str]) -> Iterator[ast.arg]:
    for each in ast.walk(node):
        if isinstance(each, ast.arg) and (each.arg in names or (each.annotation and _is_name(each.annotation, "Run"))):
            yield each


def _is_name(node: ast.AST, name: str = "run") -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _aliases(tree: ast.AST) -> dict[str, str]:
    """The attributes that only ever hold `run` or its `checkpoint`, such as `self.checkpoint`, with what they hold."""
    values = {target: ast.unparse(value) for node in ast.walk(tree) for target, value in pairs(node)}
    held: dict[str, set[str]] = defaultdict(set)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            held[node.attr].add(values.get(node, ""))
        elif isinstance(node, ast.ClassDef):
            for member in (each for each in node.body if isinstance(each, ast.FunctionDef)):
                held[member.name].add("")
    return {name: min(each) for name, each in held.items() if each in ({"run"}, {"run.checkpoint"})}


@dataclass(frozen=True)
class _Unthread:
    aliases: dict[str, str]
    modules: set[str]  # whose attributes are no aliases, as in subprocess.run

    def _is_alias(self, node: ast.AST) -> bool:
        is_named = isinstance(node, ast.Attribute) and node.attr in self.aliases
        return is_named and not used_by(node) & {"run", *self.modules}

    def _assignment(self, code: Code, node: ast.stmt) -> Edit | None:
        kept = [(target, value) for target, value in pairs(node) if not self._is_alias(target)]
        if len(kept) == len(pairs(node)):
            return None
        sides = (", ".join(map(code.of, side)) for side in zip(*kept, strict=True))
        return code.replace(node, " = ".join(sides) or "pass")

    def __call__(self, code: Code, node: ast.AST) -> Edit | None:
        parent = code.parents[node]
        match node:
            case ast.Assign() | ast.AnnAssign():
                return self._assignment(code, node)
            case ast.Attribute(attr=name) if self._is_alias(node):
                return code.replace(node, self.aliases[name])
            case ast.arg("run") if isinstance(parent, ast.arguments):
                defaults = dict(zip([*parent.posonlyargs, *parent.args][::-1], parent.defaults[::-1], strict=False))
                default = (defaults | dict(zip(parent.kwonlyargs, parent.kw_defaults, strict=True))).get(node)
                return code.remove(node, default or node)
            case ast.keyword(value=ast.Name("run")):
                return code.remove(node, node)
            case ast.Name("run") if isinstance(parent, ast.Call):
                return code.remove(node, node)
            case ast.Name("Run") if isinstance(parent, ast.List):  # Callable[[Run], ...]
                return code.remove(node, node)
        return None


def _called_run(text: str, names: Collection[str]) -> str:
    others = {each.arg for each in _parameters(ast.parse(text), names)} - {"run"}

    def rule(code: Code, node: ast.AST) -> Edit | None:
        if isinstance(node, ast.arg | ast.Name) and (node.arg if isinstance(node, ast.arg) else node.id) in others:
            return code.replace(node, "run")
        return None

    return rewritten(text, rule) if others else text


def _hiding_places(tree: ast.Module) -> Iterator[ast.AST]:
    """Code that gets the run under another name, and so would be left one argument short."""
    definitions = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    takers = {name for name, each in definitions.items() if any(_parameters(each, ["run"]))}
    takers |= {name for name, each in definitions.items() if isinstance(each, ast.ClassDef) and takers & used_by(each)}
    calls = (each for each in ast.walk(tree) if isinstance(each, ast.Call) and any(map(_is_name, each.args)))
    for call in calls:
        if (callee := ast.unparse(call.func)) in {*definitions, "getattr", "hasattr"} - takers:
            yield call
        elif callee not in definitions:  # it may be any of them
            for each in (definitions[name] for name in sorted(definitions.keys() - takers)):
                others = {node.arg for node in ast.walk(each) if isinstance(node, ast.arg)} - {"self"}
                uses = (node for node in ast.walk(each) if isinstance(node, ast.Attribute) and node.attr in _TELLING)
                yield from (node for node in uses if ast.unparse(node.value) in others)


def _bare_uses(tree: ast.Module) -> Iterator[ast.AST]:
    others = (node for node in ast.walk(tree) if not isinstance(node, ast.Attribute))
    return (node for node in others if any(map(_is_name, ast.iter_child_nodes(node))))


def _refuse(places: Iterator[ast.AST]) -> None:
    if place := next(places, None):
        raise WrongCall(
            f"Cannot export `{ast.unparse(place).splitlines()[0]}`, as it hides what becomes of the run. Call the Run "
            "`run`, and nothing else so. Only pass it on, use its members, or keep it in an attribute."
        )


def unthreaded(blocks: Sequence[str], names: Collection[str], modules: set[str]) -> list[str]:
    """`blocks` are top-level statements. A parameter is the run if it has one of `names`, or the type `Run`."""
    blocks = [_called_run(text, {"run", *names}) for text in blocks]
    tree = ast.parse("\n".join(blocks))
    _refuse(_hiding_places(tree))
    rule = _Unthread(_aliases(tree), modules)
    blocks = [rewritten(text, rule) for text in blocks]
    _refuse(_bare_uses(ast.parse("\n".join(blocks))))
    return blocks
