"""Turn what the recorder holds into plain data, with the job's own names."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from repros.base.places import Place
from repros.reduce import layers
from repros.reduce.inside.tensors import Seen, Tensors
from repros.reduce.program import CALLS, Program, Recording, Ref, Statement, Variable, mapped
from repros.watch.api import Site, model_trees, own_tensors, places_of

_ASSIGNED = re.compile(r"\(?((?:(?:self\.)?\w+, *)*(?:self\.)?\w+)\)? *(?::[^=]+)?= ")


def _name_the_weights(tensors: Tensors) -> None:
    for tree in model_trees():
        for path, module in tree:
            label = path.rpartition(".")[2]
            label = re.sub(r"\dd$", "", type(module).__name__.lower()) if label.isdecimal() or not label else label
            for name, tensor in own_tensors(module):
                if (seen := tensors.known(tensor)) and not seen.facts.path:
                    whole = ".".join(filter(None, [type(tree[0][1]).__name__, path, name]))
                    seen.update(path=whole, name=f"{label}_{name}" if name in ("weight", "bias") else name)


def _line(statement: Statement) -> Place:
    place = statement.place or {}
    line: Place = place.get("inside") or place
    return {name: line.get(name) for name in ("file", "line", "source")}


def _is_under_way(line: Place, later: Statement) -> bool:
    return line in [_line(later), *(later.place or {}).get("callers", ())]


def _path(statement: Statement | None) -> str:
    """Of its module, with a dot at the end."""
    module: str = ((statement and statement.place) or {}).get("module", "")
    return f"{module.partition(' ')[0]}."


def _names_of(statement: Statement, following: Statement | None) -> list[str]:
    """What its line assigns to, or else after the layer whose result it is."""
    is_last_of_its_line = following is None or not _is_under_way(_line(statement), following)
    found = _ASSIGNED.match(_line(statement)["source"] or "") if is_last_of_its_line else None
    if found and len(names := re.findall(r"(?:self\.)?(\w+)", found[1])) == len(statement.outputs):
        return names
    path = _path(statement)
    layer = None if _path(following).startswith(path) else re.fullmatch(r".*\.([a-z]\w*)\.", path)
    name = f"{layer[1]}_out" if layer else "out"
    names = ["part" if statement.base and statement.outputs[1:] else name] * len(statement.outputs)
    return [names[0], "h", "c"][: len(names)] if names and statement.function in layers.RECURRENT else names


def _versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "Python": platform.python_version(), "system": platform.platform()}
    if torch.cuda.is_initialized():
        versions |= {"CUDA": str(torch.version.cuda), "GPU": torch.cuda.get_device_name()}
    return versions


def finished(entries: Sequence[tuple[Statement, Site | None]], tensors: Tensors, has_compiled: bool) -> Recording:
    _name_the_weights(tensors)
    variables: dict[Ref, Variable] = {}

    def as_ref(atom: Any) -> Any:
        if isinstance(atom, Seen) and (ref := Ref(atom.number)) not in variables:
            variables[ref] = atom.variable()
        return Ref(atom.number) if isinstance(atom, Seen) else atom

    places, kept = places_of(site for _, site in entries), {each.number for each, _ in entries}
    statements = [
        replace(
            each.with_atoms(as_ref),
            outputs=mapped(each.outputs, as_ref),
            within=tuple(filter(kept.__contains__, each.within)),
            place=(place := places[site]) and {**(each.place or {}), **place},
        )
        for each, site in entries
    ]
    calls = [each for each in statements if each.form in CALLS]
    for each, following in zip(calls, [*calls[1:], None], strict=False):
        names = _names_of(each, following)
        for ref, name in zip(each.outputs, names, strict=True):
            if ref and not variables[ref].path and (name != "out" or variables[ref].name == "x"):
                variables[ref] = replace(variables[ref], name=name)
    is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_ranked else int(re.sub(r"\D", "", os.environ.get("RANK", "")) or 0)
    return Recording(Program(tuple(statements), variables), rank, sys.executable, _versions(), has_compiled)
