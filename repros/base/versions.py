"""Version ranges without `packaging`, which the environment of an old release may lack."""

from __future__ import annotations

import re
from importlib import metadata

OLDEST_TORCH = "1.11"
OLDEST_TORCH_TO_EXPLAIN = "2.1"


def release(version: str) -> tuple[int, ...]:
    """The first three numbers, so that a nightly or a local build counts as the release it leads to."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    if numbers is None:
        raise ValueError(f"{version!r} is not a version: write one such as '2.12'")
    return (*map(int, numbers[0].split(".")), 0, 0)[:3]


def within(version: str, since: str | None = None, before: str | None = None) -> bool:
    found = release(version)
    return (since is None or found >= release(since)) and (before is None or found < release(before))


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
