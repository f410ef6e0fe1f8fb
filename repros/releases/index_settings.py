"""Which package indexes the user has configured, for uv or for pip."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pypi_simple import PYPI_SIMPLE_ENDPOINT

from repros import files
from repros.errors import WrongCall

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def redacted(text: str) -> str:
    """`text` without the credentials of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def _config_folders() -> list[Path]:
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [Path(folder) for folder in (user, *system)]


def _read(path: Path) -> str:
    return files.decode(files.read_bytes(path, files.MIB)) if path.is_file() else ""


def _toml(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = tomllib.loads(_read(path))
    except tomllib.TOMLDecodeError as error:
        raise WrongCall(f"Cannot read the index settings in {path}: {error}. Mend that file.") from None
    return document.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else document


def _uv_settings() -> list[dict[str, Any]]:
    """uv's configuration files, the strongest first."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [_toml(Path(chosen))]
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true"):
        return []
    nearby = (_toml(f / name) for f in (Path.cwd(), *Path.cwd().parents) for name in ("uv.toml", "pyproject.toml"))
    shared = [_toml(folder / "uv" / "uv.toml") for folder in (*_config_folders(), Path("/etc"))]
    return [next(filter(None, nearby), {}), *shared]


def _defaults(settings: Sequence[dict[str, Any]]) -> Iterator[str | None]:
    yield from map(os.environ.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
    for each in settings:
        yield each.get("pip", {}).get("index-url")
        yield from (index.get("url") for index in each.get("index", []) if index.get("default"))
        yield each.get("index-url")
    user, *system = (folder / "pip" / "pip.conf" for folder in _config_folders())
    chosen = Path(os.environ.get("PIP_CONFIG_FILE", ""))
    shared = [user, Path.home() / ".pip" / "pip.conf", Path("/etc/pip.conf"), *system]
    for path in [] if str(chosen) == os.devnull else [chosen, Path(sys.prefix) / "pip.conf", *shared]:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(_read(path))
        except configparser.Error:
            raise WrongCall(f"Cannot read the index settings in {path}: it is not an INI file. Mend it.") from None
        for section in ("install", "global"):
            yield from (parser.get(section, key, fallback=None) for key in ("index-url", "index_url"))


def _as_url(index: str) -> str:
    index = re.sub(r"^[\w-]+=", "", index)  # uv's NAME=URL
    if index.startswith(("http://", "https://", "file://")):
        return index
    if Path(index).is_dir():
        return Path(index).resolve().as_uri()
    raise WrongCall(f"{redacted(index)!r} is not an index. Give an http(s) URL or a folder.")


def index_urls(given: Sequence[str] = ()) -> tuple[str, ...]:
    """Every index in the order uv tries them: `given`, the configured extra ones, then the default."""
    settings = _uv_settings()
    extra = [*given, *os.environ.get("UV_INDEX", "").split(), *os.environ.get("UV_EXTRA_INDEX_URL", "").split()]
    for each in settings:
        extra += [i["url"] for i in each.get("index", []) if "url" in i and not (i.get("default") or i.get("explicit"))]
        extra += [*each.get("pip", {}).get("extra-index-url", []), *each.get("extra-index-url", [])]
    default = next(filter(None, _defaults(settings)), PYPI_SIMPLE_ENDPOINT)
    return tuple(dict.fromkeys(map(_as_url, [*extra, default])))
