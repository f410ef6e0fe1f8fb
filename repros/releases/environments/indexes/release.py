"""One release of a package, as an index lists it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import cache

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version
from pypi_simple import DistributionPackage

from repros.releases.environments.indexes.settings import Address

GRACE = timedelta(days=14)  # a matching torchvision can follow torch by some days


def public_version(text: str) -> Version:
    """Without the build, so that 2.4.0+cpu and 2.4.0+cu121 are one release."""
    return Version(Version(text).public)


@cache
def _tags_of(python: tuple[int, int]) -> frozenset[tags.Tag]:
    name = f"cp{python[0]}{python[1]}"
    return frozenset([*tags.cpython_tags(python, [name]), *tags.compatible_tags(python, name)])


def _suits(file: DistributionPackage, python: tuple[int, int]) -> bool:
    with contextlib.suppress(InvalidSpecifier):
        if f"{python[0]}.{python[1]}.99" not in SpecifierSet(file.requires_python or ""):
            return False
    try:
        return not _tags_of(python).isdisjoint(parse_wheel_filename(file.filename)[3])
    except InvalidWheelFilename:
        return file.package_type == "sdist"


@dataclass(frozen=True)
class Release:
    package: str
    version: Version
    files: Sequence[DistributionPackage]
    index: Address

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    @property
    def pin(self) -> str:
        return f"{self.package}=={self.version}"

    @property
    def date(self) -> datetime | None:
        """The first upload: wheels are sometimes added or uploaded again much later."""
        return min((file.upload_time for file in self.files if file.upload_time), default=None)

    @property
    def cutoff(self) -> datetime | None:
        """The date as of which its companions are resolved."""
        return self.date + GRACE if self.date else None

    @property
    def day_built(self) -> datetime | None:
        """A nightly has it in its version."""
        with contextlib.suppress(ValueError):
            return datetime.strptime(f"{self.version.dev or 0:08}", "%Y%m%d").replace(tzinfo=timezone.utc)
        return None

    @property
    def yanked(self) -> bool:
        return all(file.is_yanked for file in self.files)

    def runs_on(self, python: tuple[int, int]) -> bool:
        return any(_suits(file, python) for file in self.files)
