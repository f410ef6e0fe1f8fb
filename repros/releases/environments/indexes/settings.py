"""Which package indexes the user has configured, for uv or for pip, and how to reach them."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pypi_simple import PYPI_SIMPLE_ENDPOINT

from repros.base import files
from repros.base.errors import WrongCall
from repros.base.text import redacted

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = dict[str, Any]
_SCHEMES = ("http://", "https://", "file://")


@dataclass(frozen=True)
class Address:
    url: str  # without credentials, so that it is safe to show
    credentials: tuple[str, str] | None = field(default=None, repr=False, compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # for its `[[index]]` table


@dataclass(frozen=True)
class Settings:
    given: Sequence[Address]  # with --index. `first` begins with them
    first: Sequence[Address]  # as in uv, the first of these that has a package is the only one used for it
    pooled: Sequence[Address]  # the default and pip's extras. Their releases add up, and the first with one supplies it
    default: Address
    uv: Table = field(repr=False)  # uv's other settings


def _config_folders() -> list[Path]:
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [Path(folder) for folder in (user, *system)]


def _read(path: Path) -> str:
    return files.decode(files.read_bytes(path, files.MIB)) if path.is_file() else ""


def _toml(path: Path) -> Table:
    try:
        document: Table = tomllib.loads(_read(path))
    except tomllib.TOMLDecodeError as error:
        raise WrongCall(f"Cannot read the index settings in {path}: {error}. Mend that file.") from None
    return document.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else document


def _uv_files() -> list[Table]:
    """uv's configuration files, the strongest first."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [_toml(Path(chosen))]
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true"):
        return []
    nearby = (_toml(f / name) for f in (Path.cwd(), *Path.cwd().parents) for name in ("uv.toml", "pyproject.toml"))
    shared = [_toml(folder / "uv" / "uv.toml") for folder in (*_config_folders(), Path("/etc"))]
    return [next(filter(None, nearby), {}), *shared]


def _in_pip_files(key: str) -> str:
    user, *system = (folder / "pip" / "pip.conf" for folder in _config_folders())
    chosen, legacy = Path(os.environ.get("PIP_CONFIG_FILE", "")), Path.home() / ".pip/pip.conf"
    if str(chosen) == os.devnull:
        return ""
    for path in (chosen, Path(sys.prefix, "pip.conf"), user, legacy, Path("/etc/pip.conf"), *system):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(_read(path))
        except configparser.Error:
            raise WrongCall(f"Cannot read the index settings in {path}: it is not an INI file. Mend it.") from None
        for section in ("install", "global"):
            for spelling in (key, key.replace("-", "_")):
                if value := parser.get(section, spelling, fallback=""):
                    return value
    return ""


def _defaults(uv_files: Sequence[Table]) -> Iterator[str | None]:
    yield from map(os.environ.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
    for each in uv_files:
        yield each.get("pip", {}).get("index-url")
        yield from (index.get("url") for index in each.get("index", []) if index.get("default"))
        yield each.get("index-url")


def _address(text: str, tables: Sequence[Table]) -> Address:
    name, url = text.split("=", 1) if re.match(r"[\w.-]+=", text) else ("", text)  # uv's NAME=URL
    table = next((each for each in tables if each.get("url", "").rstrip("/") == url.rstrip("/")), {})
    if not url.startswith(_SCHEMES):
        if not Path(url).is_dir():
            raise WrongCall(f"{redacted(url)!r} is not an index. Give an http(s) URL or a folder.")
        url = Path(url).resolve().as_uri()
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018  # it raises if a slash in the password cut the host short
    except ValueError:
        raise WrongCall("An index's URL is malformed. Percent-encode any / ? # or [ in its password.") from None
    stem = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", (name or table.get("name", "")).upper())
    credentials = os.environ.get(f"{stem}_USERNAME", ""), os.environ.get(f"{stem}_PASSWORD", "")
    if not any(credentials):
        credentials = unquote(parts.username or ""), unquote(parts.password or "")
    options = {key: value for key, value in table.items() if key in ("authenticate", "format", "ignore-error-codes")}
    return Address(redacted(url), credentials if any(credentials) else None, options)


def _existing(extras: str) -> list[str]:
    """pip passes over a folder that is not there."""
    return [each for each in extras.split() if each.startswith(_SCHEMES) or os.path.isdir(each)]


def read(given: Sequence[str] = ()) -> Settings:
    """The indexes in `given` come before those that are configured."""
    uv_files = _uv_files()
    tables = [index for each in uv_files for index in each.get("index", [])]

    def addresses(texts: Sequence[str]) -> list[Address]:
        return list(dict.fromkeys(_address(text, tables) for text in texts))

    first = [*given, *os.environ.get("UV_INDEX", "").split(), *os.environ.get("UV_EXTRA_INDEX_URL", "").split()]
    others: Table = {}
    for each in uv_files:
        first += [i["url"] for i in each.get("index", []) if "url" in i and not (i.get("default") or i.get("explicit"))]
        first += [*each.get("pip", {}).get("extra-index-url", []), *each.get("extra-index-url", [])]
        others = each | each.get("pip", {}) | others
    default = next(filter(None, _defaults(uv_files)), None)
    configured_extras = []
    if default is None:  # only then is pip.conf in force
        default = _in_pip_files("index-url") or PYPI_SIMPLE_ENDPOINT
        configured_extras = _existing(_in_pip_files("extra-index-url"))
    extras = _existing(os.environ.get("PIP_EXTRA_INDEX_URL", ""))
    pooled = [*extras, default] if extras else [default, *configured_extras]
    return Settings(addresses(given), addresses(first), addresses(pooled), _address(default, tables), others)
