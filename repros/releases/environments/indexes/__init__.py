"""The configured indexes as one: which of them supplies each package, and when its releases came out."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pypi_simple import UnsupportedRepoVersionError
from requests import HTTPError
from urllib3.exceptions import HTTPError as TransportError

from repros.base.errors import NoAnswer
from repros.base.text import redacted
from repros.releases.environments.indexes import pages
from repros.releases.environments.indexes.release import GRACE, Release, public_version
from repros.releases.environments.indexes.settings import Address, Settings

# What torch needs from its own index, under the names that its builds have used.
_TRITONS = [f"{prefix}triton{suffix}" for prefix in ("", "pytorch-") for suffix in ("", "-rocm", "-xpu")]
_TORCH_PACKAGES = ("torch", "torchvision", *_TRITONS)
_LONG_AGO = datetime(2000, 1, 1, tzinfo=timezone.utc)
_PYTORCH_INDEX_PATH = re.compile(r"/whl(/nightly|/test)?(/(cpu|xpu|cu\d+|rocm[\d.]+))?/?$")


class Index:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.unreadable: dict[Address, str] = {}  # pip's extra indexes that failed. pip skips these too
        self._pages: dict[tuple[Address, str], list[Release]] = {}
        self._releases: dict[str, list[Release]] = {}
        self._late: set[Address] = set()  # mirrors that date a file by when they copied it
        self._all = list(dict.fromkeys([*settings.first, *settings.pooled]))

    def _read(self, index: Address, package: str) -> list[Release]:
        try:
            listed = [] if index in self.unreadable else pages.read(index, package)
        except (OSError, ValueError, TransportError, UnsupportedRepoVersionError) as error:
            status = getattr(error.response, "status_code", 0) if isinstance(error, HTTPError) else 0
            if status == 403 and index != self.settings.default:
                return []  # how PyTorch's index says that it lacks a package
            advice = "Check its credentials." if status in (401, 403) else "Check the address, or try again."
            problem = redacted(f"Cannot read {package} from the index {index.url}: {error}\n{advice}")
            if index in (*self.settings.first, self.settings.default):
                raise NoAnswer(problem) from None
            self.unreadable[index] = problem
            return []
        grouped = defaultdict(list)
        for file in listed:
            with contextlib.suppress(InvalidVersion):
                grouped[public_version(file.version or "")].append(file)
        return [Release(package, version, grouped[version], index) for version in sorted(grouped)]

    def on(self, index: Address, package: str) -> list[Release]:
        if (index, package) not in self._pages:
            self._pages[index, package] = self._read(index, package)
        return self._pages[index, package]

    def is_pytorch_index(self, index: Address) -> bool:
        """PyTorch's indexes also hold old copies of what torch depends on, which must not hide today's."""
        torch = self.on(index, "torch") if index != self.settings.default else []
        is_nightly = all(release.version.is_devrelease for release in torch)
        return bool(torch) and (is_nightly or bool(_PYTORCH_INDEX_PATH.search(index.url)))

    def _supplies(self, index: Address, package: str) -> bool:
        if not self.on(index, package):
            return False
        builds = (file.version or "" for release in self.on(index, package) for file in release.files)
        return (
            not self.is_pytorch_index(index)
            or package in _TORCH_PACKAGES
            or any("+" in b or "dev" in b for b in builds)
        )

    def _first_with(self, package: str, indexes: Iterable[Address]) -> list[Release]:
        return next(filter(None, (self.on(index, package) for index in indexes)), [])

    def _listed(self, package: str) -> list[Release]:
        for index in self.settings.first:
            if self._supplies(index, package):
                return self.on(index, package)
        suppliers = [index for index in reversed(self.settings.pooled) if self._supplies(index, package)]
        pooled = {release.version: release for index in suppliers for release in self.on(index, package)}
        return [pooled[version] for version in sorted(pooled)] or self._first_with(package, self._all)

    def _dated(self, package: str, releases: Sequence[Release]) -> list[Release]:
        """Each with the earliest date that is known. A mirror may drop the dates, or give those of its last copy."""
        known: dict[Version, list[datetime]] = defaultdict(list)
        # Other indexes are asked only if need be, so that a private package's name is not sent to a public one.
        asks_all = package in _TORCH_PACKAGES or any(not each.date or each.index in self._late for each in releases)
        for index in (each for each in self._all if asks_all or (each, package) in self._pages):
            with contextlib.suppress(NoAnswer):  # an index that is asked only for dates may be down
                for each in self.on(index, package):
                    known[each.version] += filter(None, [each.date, each.day_built])
        dated = []
        for release in releases:
            earliest = min(known[release.version], default=None)
            if earliest and release.date and release.date - earliest > GRACE:
                self._late.add(release.index)
            if earliest != release.date:
                release = replace(release, files=[replace(file, upload_time=earliest) for file in release.files])
            dated.append(release)
        return dated

    def releases(self, package: str) -> list[Release]:
        """Oldest first, with yanked releases and pre-releases."""
        name = canonicalize_name(package)
        if name not in self._releases:
            self._releases[name] = self._dated(name, self._listed(name))
        return self._releases[name]

    def has_dates(self, index: Address) -> bool:
        """Whether its dates can be trusted, judging by the pages read so far."""
        if index in self._late:
            return False
        read = [page for (each, _), page in list(self._pages.items()) if each == index and page]
        return all(any(release.date for release in page) for page in read) if read else index == self.settings.default

    def order(self) -> list[Address]:
        """For uv, which takes a package from the first index that has it. pip's extras come after the default."""
        ranked = dict.fromkeys([*self.settings.first, self.settings.default, *self.settings.pooled])
        return [index for index in sorted(ranked, key=self.is_pytorch_index) if index not in self.unreadable]

    def write_overrides(self, folder: Path, packages: Sequence[str]) -> None:
        """Write an index for uv to ask first, with those of `packages` that `order` alone would get wrong."""
        order = self.order()
        own = _TORCH_PACKAGES if any(map(self.is_pytorch_index, order)) else ()
        for package in {*map(canonicalize_name, packages), *own}:
            releases = self.releases(package)
            if releases != self._first_with(package, order):
                listed = [file for release in releases for file in release.files]
                # --exclude-newer would hide undated files, and a late copy of the Triton that torch pins.
                if package in _TRITONS or not any(file.upload_time for file in listed):
                    listed = [replace(file, upload_time=_LONG_AGO) for file in listed]
                pages.write(folder, package, listed)
