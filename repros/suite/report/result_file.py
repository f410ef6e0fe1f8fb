"""The JSON file that `run`, `matrix` and `pytest --json` write and `report` reads."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from repros.base import files
from repros.base.errors import WrongCall
from repros.harness.setups import Setup
from repros.suite.results import OUTCOMES, Batch, Result

SIZE_LIMIT = 64 * files.MIB
_JSON_TYPES: dict[str, Any] = {"str": str, "int": int, "float": (int, float), "bool": bool, "list": list, "dict": dict}
# Format 1 leaves these out while they have their defaults.
_ONLY_IF_SET = {"fsdp": False, "compile": "none", "candidate": False, "earlier_attempts": [], "numbers": {}}
T = TypeVar("T", Batch, Result, Setup)


def _entry(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in pairs if name not in _ONLY_IF_SET or value != _ONLY_IF_SET[name]}


def save(path: Path, batches: Sequence[Batch]) -> None:
    files.write_json(path, {"runs": [asdict(batch, dict_factory=_entry) for batch in batches]})


def _checked(kind: type[T], entry: object) -> dict[str, Any]:
    """The fields of `kind` in `entry`. Others are ignored: a later release may add some."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"expected an object, found {type(entry).__name__}")
    values = {}
    for field in fields(kind):
        value = entry.get(field.name)
        if value is None:
            if field.default is MISSING and field.default_factory is MISSING:
                raise ValueError(f'"{field.name}" is missing')
        elif isinstance(value, _JSON_TYPES.get(str(field.type).partition("[")[0], dict)):
            values[field.name] = value
        else:
            raise ValueError(f'"{field.name}" has the wrong type')
    return values


def parse_result(entry: object) -> Result:
    values = _checked(Result, entry)
    for name in ("outcome", "expected"):
        if values[name] not in OUTCOMES:
            raise ValueError(f'"{name}" is {values[name]!r}, not one of {", ".join(OUTCOMES)}')
    values["earlier_attempts"] = list(map(str, values.get("earlier_attempts", [])))
    return Result(**{**values, "setup": Setup(**_checked(Setup, values["setup"]))})


def parse_batch(entry: object) -> Batch:
    values = _checked(Batch, entry)
    values["packages"] = {name: str(version) for name, version in values["packages"].items()}
    values["warnings"] = [str(warning) for warning in values.get("warnings", [])]
    return Batch(**{**values, "results": [parse_result(result) for result in values.get("results", [])]})


def load(path: Path) -> list[Batch]:
    try:
        document = json.loads(files.read_bytes(path, SIZE_LIMIT))
        if not isinstance(document, dict) or not isinstance(document.get("runs"), list):
            raise ValueError('it has no "runs" list')
        if not isinstance(document.get("format"), int | float):
            raise ValueError('"format" is not a number')
        if document["format"] != files.FORMAT:
            raise WrongCall(
                f"{path} has format {document['format']}, and this release reads format {files.FORMAT}. Upgrade repros."
            )
        return [parse_batch(entry) for entry in document["runs"]]
    except (ValueError, RecursionError) as error:
        raise WrongCall(
            f"{path} is not a result file: {error}. Pass one written by `repros run --json` or `repros matrix --json`."
        ) from None
