"""Read and write an index's page for one package."""

from __future__ import annotations

import contextlib
import html
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import requests
from pypi_simple import ACCEPT_JSON_PREFERRED, DistributionPackage, ProjectPage, RepositoryPage
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from repros.base import files
from repros.base.text import redacted
from repros.releases.environments.indexes.settings import Address

PAGE_LIMIT = 128 * files.MIB
_TIMEOUT_SECONDS = 30
_RETRY = Retry(
    total=4, connect=2, backoff_factor=0.25, status_forcelist=(408, 429, 500, 502, 503, 504), retry_after_max=30
)


def _from_html(package: str, page: bytes, url: str) -> Iterable[DistributionPackage]:
    """pypi-simple reads upload times from JSON alone, and PyTorch's indexes give them in HTML."""
    for link in RepositoryPage.from_html(page, url).links:
        file = DistributionPackage.from_link(link, package)
        with contextlib.suppress(ValueError):
            # Up to the seconds: Python 3.10 cannot parse all that may follow.
            seconds = (link.get_str_attrib("data-upload-time") or "")[:19]
            file = replace(file, upload_time=datetime.fromisoformat(seconds).replace(tzinfo=timezone.utc))
        yield file


def read(index: Address, package: str) -> list[DistributionPackage]:
    """Empty if the index lacks the package."""
    url = f"{index.url.rstrip('/')}/{package}/"
    if url.startswith("file://"):
        path = Path(url2pathname(urlparse(url).path), "index.html")
        return list(_from_html(package, files.read_bytes(path, PAGE_LIMIT), url)) if path.is_file() else []
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        session.verify = os.environ.get("SSL_CERT_FILE") or True  # as uv does
        session.auth, session.headers["Accept"] = index.credentials, ACCEPT_JSON_PREFERRED
        response = session.get(url, stream=True, timeout=_TIMEOUT_SECONDS)
        if response.status_code in (404, *index.options.get("ignore-error-codes", ())):
            return []
        response.raise_for_status()
        page = response.raw.read(PAGE_LIMIT + 1, decode_content=True)
    if len(page) > PAGE_LIMIT:
        raise ValueError(f"its page is over the limit of {PAGE_LIMIT // files.MIB} MiB")
    if "html" in response.headers.get("Content-Type", "html"):
        return list(_from_html(package, page, response.url))
    return ProjectPage.from_json_data(json.loads(page), response.url).packages


def _link(file: DistributionPackage) -> str:
    digest = f"#sha256={file.digests['sha256']}" if "sha256" in file.digests else ""
    attributes = {
        "href": redacted(file.url) + digest,
        "data-requires-python": file.requires_python,
        "data-upload-time": file.upload_time and file.upload_time.isoformat(),
        "data-core-metadata": file.has_metadata and "true",
        "data-yanked": file.is_yanked and (file.yanked_reason or "yanked"),
    }
    words = " ".join(f'{name}="{html.escape(value)}"' for name, value in attributes.items() if value)
    return f"<a {words}>{html.escape(file.filename)}</a>\n"


def write(folder: Path, package: str, listed: Iterable[DistributionPackage]) -> None:
    """Add a page to the index in `folder`. Its files stay where they are."""
    (folder / package).mkdir(parents=True, exist_ok=True)
    (folder / package / "index.html").write_text("<!DOCTYPE html>\n" + "".join(map(_link, listed)), encoding="utf-8")
