"""Bring a finding that an earlier release has stored up to today's fields."""

from __future__ import annotations

from typing import Any

_PLACES = {"saved": "saved at", "write": "written at", "checkpoint": "checkpoint", "lookup": "looked up"}
_DETAILS = {"tensor": "tensor", "alias": "aliasing"}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    if "labels" in record:
        return record
    places, details = ({name: each[name] for name in each if name in record} for each in (_PLACES, _DETAILS))
    lines = [f"{role} {at['file']}:{at['line']}" for role in places if (at := record[role])]
    key = " ".join([record["kind"], *lines, record.get("attribute", "")])
    return {"id": key, **record, "labels": {"places": places, "details": details}}
