"""Where two ranks that stand at different lines can have parted.

Nothing is traced. Once a mismatch is certain, the statements round one rank's line are read for the ways in which the
other can have missed it.
"""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Line = tuple[str, int]
_LOOPS = ast.For, ast.While
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_MOST_LINES = 20_000  # of a file
_MOST_BRANCHES, _MOST_LOOPS = 3, 2


class Fork(NamedTuple):
    """A branch, with the `break`, `continue` or `return` that it guards if it has one, or else a loop."""

    file: str
    branch: int | None = None
    exit: int | None = None
    loop: int | None = None


class Path(NamedTuple):
    """A rank's frames, innermost first."""

    now: Sequence[Line]
    before: Sequence[Line]  # at the last collective in which the ranks met
    has_issued: bool  # a collective, from where it is now


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.ExceptHandler) and node.lineno <= line <= (node.end_lineno or 0)


def _statements_round(file: str, line: int) -> list[ast.AST]:
    """Innermost first, up to the function that holds the line."""
    lines = linecache.getlines(file)
    try:
        with warnings.catch_warnings():  # Python gave them already, when it compiled the file
            warnings.simplefilter("ignore")
            found: list[ast.AST] = [ast.parse("".join(lines) if len(lines) <= _MOST_LINES else "")]
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since
        return []
    while inner := next((each for each in ast.iter_child_nodes(found[0]) if _spans(each, line)), None):
        found = [inner] if isinstance(inner, _FUNCTIONS) else [inner, *found]
    return found


def _exits(node: ast.AST, branch: int | None = None, in_a_loop: bool = False) -> Iterator[tuple[int | None, ast.stmt]]:
    """The statements that leave `node` or skip the rest of it, each with the line of its `if`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break | ast.Continue) and not in_a_loop):
            yield branch, child
        elif not isinstance(child, (*_FUNCTIONS, ast.expr)):
            own = child.lineno if isinstance(child, ast.If) else branch
            yield from _exits(child, own, in_a_loop or isinstance(child, _LOOPS))


def _ways_round(ours: Sequence[Line], theirs: Sequence[Line], before: Sequence[Line]) -> Iterator[Fork]:
    """`before` is where the other rank last issued a collective. It came into any loop round that as this one did."""
    elsewhere, was_together = [each for each in theirs if each not in ours], False
    for file, line in (each for each in ours if each not in theirs):

        def holds(node: ast.AST, lines: Sequence[Line], file: str = file) -> bool:
            is_module = isinstance(node, ast.Module)
            return any(path == file and (is_module or _spans(node, at)) for path, at in lines)

        for node in _statements_round(file, line):
            is_shared = holds(node, elsewhere)
            if isinstance(node, _LOOPS) and (is_shared or holds(node, before)):
                was_together = True
                for branch, each in _exits(node):
                    if each.lineno < line if isinstance(each, ast.Continue) else not is_shared:
                        yield Fork(file, branch, each.lineno)
                if not is_shared:
                    yield Fork(file, loop=node.lineno)
            elif isinstance(node, ast.If) and not was_together:
                if not any(holds(each, elsewhere) for each in _arm(node, line)):
                    yield Fork(file, node.lineno)
            elif isinstance(node, _FUNCTIONS) and not was_together and not is_shared:
                yield from (Fork(file, branch, each.lineno) for branch, each in _exits(node) if each.lineno < line)
            if is_shared:
                return


def _arm(node: ast.If, line: int) -> list[ast.stmt]:
    return node.orelse if any(_spans(each, line) for each in node.orelse) else node.body


def forks(one: Path, other: Path) -> list[Fork]:
    sides = [(ours, theirs) for ours, theirs in ((one, other), (other, one)) if ours.has_issued]
    found = dict.fromkeys(each for ours, theirs in sides for each in _ways_round(ours.now, theirs.now, theirs.before))
    branches, loops = [each for each in found if not each.loop], [each for each in found if each.loop]
    return branches[:_MOST_BRANCHES] + loops[:_MOST_LOOPS]
