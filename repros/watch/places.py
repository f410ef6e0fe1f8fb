"""A line of the job, in the form that leaves its process."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable

from torch import nn

from repros.base.places import Place
from repros.watch.names import module_paths, path_of
from repros.watch.sites import Site

_COMMAND = "<string>"  # of `python -c`, by which multiprocessing starts a rank


def _quoted(file: str, line: int) -> Place:
    return {"file": file, "line": line, "source": linecache.getline(file, line).strip()}


def places_of(sites: Iterable[Site | None]) -> dict[Site | None, Place | None]:
    """For many at once, where `place` would search all modules for each."""
    paths = module_paths()
    return {each: place(each, path_of=lambda module: paths.get(id(module), "")) for each in set(sites)}


def place(site: Site | None, op: str | None = None, path_of: Callable[[nn.Module], str] = path_of) -> Place | None:
    """None where there is no line to give."""
    if site is None or not site.file:
        return None
    extra = {"op": op, "module": None, "inside": site.inside and _quoted(*site.inside)}
    if site.module and (module := site.module()) is not None:
        kind, path = type(module).__name__, path_of(module) or type(module).__name__
        extra["module"] = path if path == kind else f"{path} ({kind})"
    above = [each for each in site.callers or () if each[0] != _COMMAND and each != site[:2]]  # as a comprehension's is
    callers = {} if site.callers is None else {"callers": [_quoted(*each) for each in above]}
    return _quoted(site.file, site.line) | callers | {name: value for name, value in extra.items() if value}
