"""The table, for people to read."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from repros.base.places import Place, short_path
from repros.base.text import count
from repros.explainer.table.joined import Json

_HEADINGS = "module", "class", "mode", "parameters", "frozen", "optimizer", "gradients", "moved"
_RIGHT = {"parameters"}
_MOST_ROWS, _MOST_MODELS = 60, 20  # a longer model has siblings that are alike share their rows
_MANY_SIBLINGS = 8  # from which on those with names are folded, as well as those with numbers
_WIDEST = 60  # a longer cell pushes its own row out, and no other


@dataclass
class _Node:
    name: str  # within its parent
    rows: list[Json]  # several, once it stands for siblings
    children: list[_Node] = field(default_factory=list)


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _tree(rows: Sequence[Json]) -> _Node:
    path = [("", _Node("", [rows[0]]))]
    for row in rows[1:]:
        while not row["name"].startswith(path[-1][0]):
            path.pop()
        prefix, parent = path[-1]
        parent.children.append(node := _Node(row["name"].removeprefix(prefix), [row]))
        path.append((f"{row['name']}.", node))
    return path[0][1]


def _likeness(node: _Node) -> object:
    """All that rows must agree in to be folded. How far they moved is given as a range."""
    facts = [node.rows[0][name] for name in ("class", "mode", "parameters", "frozen", "optimizers", "gradients")]
    moved = node.rows[0]["moved"]
    state = node.rows[0]["changed"], node.rows[0]["in_no_optimizer"], bool(moved) if isinstance(moved, float) else moved
    return facts, state, [(each.name, _likeness(each)) for each in node.children]


def _as_one(name: str, alike: Sequence[_Node]) -> _Node:
    children = [_as_one(each[0].name, each) for each in zip(*(each.children for each in alike), strict=True)]
    return _Node(name, [row for each in alike for row in each.rows], children)


def _names(names: Sequence[str]) -> str:
    if names[0].isdecimal() and list(names) == [str(int(names[0]) + at) for at in range(len(names))]:
        return f"{{{names[0]}-{names[-1]}}}"
    return f"{{{','.join(names)}}}" if len(names) <= 4 else f"{{{names[0]},{names[1]},...,{names[-1]}}}"


def _folded(node: _Node) -> _Node:
    groups: dict[str, list[_Node]] = {}
    for child in map(_folded, node.children):
        may_fold = child.name.isdecimal() or len(node.children) > _MANY_SIBLINGS
        groups.setdefault(repr(_likeness(child)) if may_fold else child.name, []).append(child)
    children = [_as_one(_names([c.name for c in each]), each) if each[1:] else each[0] for each in groups.values()]
    return _Node(node.name, node.rows, children)


def _mode(row: Json) -> str:
    return ", ".join(f"{mode} {each}" for mode, each in row["passes"].items()) if row["mode"] == "both" else row["mode"]


def _moved(rows: Sequence[Json]) -> str:
    if not isinstance(moved := rows[0]["moved"], float):
        return moved or "cannot tell"
    if not moved:
        return "a little" if rows[0]["changed"] else "0"
    low, high = (f"{end(each['moved'] for each in rows):.2g}" for end in (min, max))
    return low if low == high else f"{low} to {high}"


def _cells(node: _Node, prefix: str, labels: Sequence[str]) -> Iterator[list[str]]:
    row, name = node.rows[0], prefix + node.name
    cells = [name or "(all)", row["class"], _mode(row)]
    if row["gradients"] is not None:
        holders = [labels[at] for at in row["optimizers"]] + ["none"] * bool(row["in_no_optimizer"])
        cells += [f"{row['parameters']:,}", row["frozen"], ", ".join(holders), row["gradients"], _moved(node.rows)]
    yield cells
    for child in node.children:
        yield from _cells(child, name and f"{name}.", labels)


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    rows = [[*map(_escaped, row), *[""] * (len(_HEADINGS) - len(row))] for row in rows]
    widths = [max(width for width in map(_width, column) if width <= _WIDEST) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(_HEADINGS, row, gaps, strict=True)
        yield "  ".join(gap + cell if heading in _RIGHT else cell + gap for heading, cell, gap in cells).rstrip()


def _built(place: Place | None) -> str:
    return f"built at {short_path(place['file'])}:{place['line']}" if place else "built out of view"


def _of_model(model: Json, has_ranks: bool) -> str:
    optimizers, rows, first, last = model["optimizers"], model["modules"], model["first_step"], model["last_step"]
    kinds = [each["class"] for each in optimizers]
    labels = [
        f"{kind} {kinds[: at + 1].count(kind)}" if kinds.count(kind) > 1 else kind for at, kind in enumerate(kinds)
    ]
    span = f"from step {first} to {last}" if first else f"after {count(last, 'step')}"
    title = [model["class"], _built(model["built"]), span]
    if has_ranks:
        title.append(f"on rank{'s' * (len(model['ranks']) > 1)} {', '.join(map(str, model['ranks']))}")
    if rows[0]["last_mode"] != rows[0]["mode"]:
        title.append(f"left in {rows[0]['last_mode']} mode")
    tree = _folded(_tree(rows)) if len(rows) > _MOST_ROWS else _tree(rows)
    lines = list(_aligned([_HEADINGS, *_cells(tree, "", labels)]))
    for label, each in zip(labels, optimizers, strict=True):
        steps = f"took {count(each['steps'], 'step')}" if each["steps"] else "was not seen to step"
        lines.append(_escaped(f"{label} was {_built(each['built'])}, and {steps}."))
    return "\n  ".join([_escaped(f"repros explain: {', '.join(title)}"), *lines])


def table_text(table: Json) -> str:
    models = table["models"]
    has_ranks = any(each["ranks"] != [0] for each in models)
    parts = [_of_model(each, has_ranks) for each in models[-_MOST_MODELS:]]
    if left_out := table["left_out"] + len(models[:-_MOST_MODELS]):
        parts.append(f"repros explain: the table leaves out {count(left_out, 'earlier model')}.")
    return "\n\n".join(parts) or "repros explain: the table is empty, as no nn.Module with parameters was seen in use."
