"""Break the lines that rewriting made too long."""

from __future__ import annotations

import contextlib
import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass

WIDTH = 120
_CLAUSES = ("for", "if", "else", ",", "|")  # where a line may break, the best first


@dataclass(frozen=True)
class _Break:
    word: str
    column: int
    brackets: tuple[int, ...]  # the columns of those that are open


def _breaks(line: str) -> Iterator[_Break]:
    """Those outside brackets too, and a comment."""
    brackets: tuple[int, ...] = ()
    with contextlib.suppress(tokenize.TokenError):  # the line may be a part of a statement
        for kind, word, (_, column), _, _ in tokenize.generate_tokens(io.StringIO(line).readline):
            if (kind == tokenize.OP and word in "([{") or re.fullmatch("[fF][\"']+", word):
                brackets += (column,)
            elif (kind == tokenize.OP and word in ")]}") or tokenize.tok_name[kind] == "FSTRING_END":
                brackets = brackets[:-1]
            elif kind == tokenize.COMMENT:
                yield _Break("#", column, ())
            elif word in _CLAUSES and all(line[each] in "([{" for each in brackets):
                yield _Break(word, column + (word == ","), brackets)


def _continued(line: str, breaks: list[_Break], start: int, indent: int) -> list[str]:
    """What follows the column `start`. Each further line hangs under its bracket, if it fits there."""
    rest = " " * indent + line[start:].lstrip()
    shift = len(rest) - len(line)
    usable = [each for each in breaks if each.brackets and start < each.column <= WIDTH - shift]
    if len(rest) <= WIDTH or not usable:
        return [rest]
    hanging = len(line) - len(line.lstrip()) + 8
    usable = [each for each in usable if hanging + len(line) - each.column <= WIDTH] or usable  # one break is enough
    best = min(usable, key=lambda each: (len(each.brackets), _CLAUSES.index(each.word), -each.column))
    under = best.brackets[-1] + 1 + shift if best.brackets[-1] >= start else indent
    if under + len(line[best.column :].lstrip()) > WIDTH:
        under = hanging
    return [rest[: best.column + shift].rstrip(), *_continued(line, breaks, best.column, under)]


def fitted(line: str) -> list[str]:
    if len(line) <= WIDTH:
        return [line]
    breaks, indent = list(_breaks(line)), len(line) - len(line.lstrip())
    if breaks and breaks[-1].word == "#" and (column := breaks[-1].column) > indent:
        return [" " * indent + line[column:], *fitted(line[:column].rstrip())]
    is_conditional = any(each.word == "else" and not each.brackets for each in breaks)
    if is_conditional and (target := re.match(r" *(return|[\w., ]+ =) ", line)):
        return fitted(f"{target[0]}({line[target.end() :]})")
    return _continued(line, breaks, 0, indent)
