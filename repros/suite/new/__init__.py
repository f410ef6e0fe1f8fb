"""Start a case file from the template, or from a built-in case."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from repros.base import files
from repros.base.errors import WrongCall
from repros.harness.case import NAME
from repros.suite import catalog


def _starting_point(like: str | None) -> catalog.CaseFile:
    if like is None:
        return catalog.read(Path(__file__).with_name("template.py"))
    found, variant = catalog.find(like)
    if variant or not found.is_built_in:
        raise WrongCall("--like takes the name of a whole built-in case. `repros list` shows them.")
    return found


def write_case(given: str, folder: Path, like: str | None = None) -> Path:
    name = given.removesuffix(".py").replace("_", "-")
    if not NAME.fullmatch(name) or len(name) > 80:
        raise WrongCall(f"{given!r} cannot name a case. Use up to 80 lower-case letters, digits and hyphens.")
    if any(found.case.name == name for found in catalog.built_in()):
        raise WrongCall(f"There is a built-in case named {name}. Choose another name.")
    path = folder / f"{name.replace('-', '_')}.py"
    if path.exists():
        raise WrongCall(f"{path} exists already. Choose another name, or move that file.")
    if importlib.util.find_spec(path.stem) is not None:
        raise WrongCall(f"{path} would hide the module {path.stem} from scripts beside it. Choose another name.")
    start = _starting_point(like)
    files.write_text(path, start.source.text.replace(f'"{start.case.name}"', f'"{name}"'))
    return path
