"""A package's releases, with their dates, wheels and yanks, as the index lists them."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import requests
from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pypi_simple import (
    DistributionPackage,
    NoSuchProjectError,
    ProjectPage,
    PyPISimple,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
)

from repros import files
from repros.errors import NoAnswer
from repros.releases.index_settings import redacted

_TIMEOUT_SECONDS = 30
PAGE_LIMIT = 128 * files.MIB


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
    index: str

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
    def yanked(self) -> bool:
        return all(file.is_yanked for file in self.files)

    def runs_on(self, python: tuple[int, int]) -> bool:
        return any(_suits(file, python) for file in self.files)


def _limit_size(response: requests.Response, **_: object) -> None:
    body = bytearray()
    for chunk in response.iter_content(files.MIB):
        body += chunk
        if len(body) > PAGE_LIMIT:
            raise ValueError(f"its page is over the limit of {PAGE_LIMIT // files.MIB} MiB")
    response._content = bytes(body)  # where requests keeps a body that has been read


def _page(url: str, package: str) -> ProjectPage | None:
    if url.startswith("file://"):
        path = Path(url2pathname(urlparse(url).path), package, "index.html")
        return ProjectPage.from_html(package, files.read_bytes(path, PAGE_LIMIT)) if path.is_file() else None
    with PyPISimple(url) as client:
        client.s.hooks["response"].append(_limit_size)
        client.s.verify = os.environ.get("SSL_CERT_FILE") or True  # as uv does
        try:
            return client.get_project_page(package, timeout=_TIMEOUT_SECONDS)
        except NoSuchProjectError:
            return None


class Index:
    """As in uv, the first of `urls` that has a package is the only one asked for its releases."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = urls
        self._on = cache(self._read)

    def _read(self, url: str, package: str) -> list[Release]:
        try:
            page = _page(url, package)
        except (OSError, ValueError, UnsupportedContentTypeError, UnsupportedRepoVersionError) as error:
            forbidden = isinstance(error, requests.HTTPError) and getattr(error.response, "status_code", 0) == 403
            if forbidden and url != self.urls[-1]:
                return []  # how PyTorch's index says that it lacks a package
            raise NoAnswer(
                redacted(f"Cannot read {package} from the index {url}: {error}\nCheck the address, or try again.")
            ) from None
        grouped = defaultdict(list)
        for file in page.packages if page else ():
            with contextlib.suppress(InvalidVersion):
                grouped[public_version(file.version or "")].append(file)
        return [Release(package, version, grouped[version], url) for version in sorted(grouped)]

    def releases(self, package: str, on: str | None = None) -> list[Release]:
        """Oldest first, with yanked releases and pre-releases."""
        name = canonicalize_name(package)
        return next(filter(None, (self._on(url, name) for url in ([on] if on else self.urls))), [])
