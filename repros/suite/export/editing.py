"""Change Python source by its syntax tree, and leave the rest of the text, comments included, as it is."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

_Located = ast.stmt | ast.expr | ast.arg | ast.keyword


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    text: str


def lines_of(statement: ast.stmt) -> range:
    """Indices into the file's lines, decorators included."""
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return range(first - 1, statement.end_lineno or first)


class Code:
    """A parsed text. A method that cannot make its edit in the given layout returns None."""

    def __init__(self, text: str) -> None:
        self.text, self.tree, self._lines = text, ast.parse(text), text.split("\n")
        self._offsets = [0, *itertools.accumulate(len(line) + 1 for line in self._lines)]
        self.parents: dict[ast.AST, ast.AST] = {}  # of the nodes that `edits` has come to

    def _offset(self, line: int, column: int) -> int:
        return self._offsets[line - 1] + len(self._lines[line - 1].encode()[:column].decode())  # ast counts bytes

    def span(self, node: _Located) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def of(self, node: _Located) -> str:
        return self.text[slice(*self.span(node))]

    def operand(self, node: ast.expr) -> str:
        """Its text, fit to be followed by a dot or a call."""
        text = self.of(node)
        is_whole = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
        return text if is_whole and not re.search(r"\n\s*\.", text) else f"({text})"

    def arguments(self, call: ast.Call, skip: int = 0) -> list[str]:
        return [*map(self.of, call.args[skip:]), *map(self.of, call.keywords)]

    def quote_around(self, node: ast.AST) -> str:
        """That of the f-string which holds the node, if one does. Before Python 3.12 it may not be used inside."""
        while node in self.parents and not isinstance(node, ast.JoinedStr):
            node = self.parents[node]
        return self.of(node)[-1] if isinstance(node, ast.JoinedStr) else ""

    def replace(self, node: _Located, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def replace_loosely(self, node: ast.expr, text: str) -> Edit:
        """For a `text` that binds less tightly than the node, such as a conditional."""
        stands_alone = isinstance(self.parents[node], ast.stmt | ast.keyword)
        return self.replace(node, text if stands_alone else f"({text})")

    def remove(self, node: _Located) -> Edit:
        """Take one item out of a list with commas."""
        start, end = self.span(node)
        if comma := re.match(r"\s*,\s*", self.text[end:]):
            return Edit(start, end + comma.end(), "")
        return Edit(len(re.sub(r",\s*$", "", self.text[:start])), end, "")

    def _indent(self, statement: ast.stmt) -> str | None:
        before = self.text[self._offsets[statement.lineno - 1] : self.span(statement)[0]]
        return None if before.strip() else before

    def _comment(self, node: _Located) -> str:
        """What follows the node on its last line, if that is a comment."""
        found = re.match(r"[ ):]*?( *#.*)", self.text[self.span(node)[1] :])
        return found[1] if found else ""

    def become(self, statement: ast.stmt, lines: Sequence[str]) -> Edit | None:
        """Replace a simple statement. Its comment goes with the first of `lines`."""
        indent, comment = self._indent(statement), self._comment(statement)
        if indent is None and len(lines) > 1:
            return None
        start, end = self.span(statement)
        return Edit(start, end + len(comment), f"\n{indent}".join([lines[0] + comment, *lines[1:]]))

    def delete(self, statement: ast.stmt) -> Edit | None:
        if self._lines[statement.lineno - 1].strip() != self.of(statement):
            return None
        return Edit(self._offsets[statement.lineno - 1] - 1, self.span(statement)[1], "")

    def unwrap(self, statement: ast.stmt, head: ast.expr, body: Sequence[ast.stmt], first: str = "") -> Edit | None:
        """Replace a compound statement, whose first line ends with `head`, by the line `first` and its `body`."""
        outer, inner = self._indent(statement), self._indent(body[0])
        strings = (node for node in ast.walk(statement) if isinstance(node, ast.Constant | ast.JoinedStr))
        if outer is None or inner is None or any(node.lineno != node.end_lineno for node in strings):
            return None
        start = lines_of(body[0]).start
        while self._lines[start - 1].lstrip().startswith("#"):
            start -= 1
        lines = [re.sub(f"^{inner}", outer, line) for line in self._lines[start : lines_of(body[-1]).stop]]
        opening = (first + self._comment(head)).strip()
        text = "\n".join([outer + opening, *lines] if opening else lines)
        return Edit(self._offsets[statement.lineno - 1], self._offsets[lines_of(statement).stop] - 1, text)

    def edits(self, rule: Rule, node: ast.AST) -> Iterator[Edit]:
        """The outermost edits that `rule` makes below the node."""
        for child in ast.iter_child_nodes(node):
            self.parents[child] = node
            if edit := rule(self, child):
                yield edit
            else:
                yield from self.edits(rule, child)


Rule = Callable[[Code, ast.AST], Edit | None]


def rewritten(text: str, rule: Rule) -> str:
    """The text once `rule` finds nothing more to change in it."""
    while edits := list((code := Code(text)).edits(rule, code.tree)):
        untouched = len(text)
        for edit in sorted(edits, key=lambda edit: -edit.start):
            if edit.end <= untouched:  # one that overlaps is found again in the next round
                text, untouched = text[: edit.start] + edit.text + text[edit.end :], edit.start
    return text
