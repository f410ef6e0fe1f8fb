"""Calls to uv, with the user's indexes and network, and none of their choices of versions or links."""

from __future__ import annotations

import json
import math
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from repros.base import processes
from repros.base.errors import NoAnswer
from repros.base.exits import ending
from repros.base.text import last_part, one_line, redacted
from repros.releases.environments.indexes.settings import Address

# Of uv's settings only these are kept, which say how to reach the network and where to get a Python.
_KEPT_SETTINGS = re.compile(
    r"native-tls|system-certs|allow-insecure-host|keyring-provider|offline|(https?|no)-proxy|concurrent-\w+"
    r"|python-(downloads(-json-url)?|preference|install-mirror)"
)
_KEPT_VARIABLES = re.compile(
    r"UV_(NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|KEYRING_PROVIDER|CREDENTIALS_DIR|OFFLINE|HTTP_\w+|\w+_TIMEOUT"
    r"|CONCURRENT_\w+|(NO_)?MANAGED_PYTHON|PYTHON_(DOWNLOADS|PREFERENCE|INSTALL)\w*|(CUDA_DRIVER_VERSION|AMD_GPU_\w+))"
    r"|(?!UV_|VIRTUAL_ENV$|CONDA_PREFIX$|PYTHONPATH$|PYTHONHOME$).*"
)


def kept_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if _KEPT_SETTINGS.fullmatch(key)}


def _toml(table: Mapping[str, Any]) -> str:
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())


@dataclass(frozen=True)
class Uv:
    cache: Path
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    indexes: Sequence[Address] = ()  # the last is the default
    stop: threading.Event | None = None  # for work in the background, which also runs at a low priority

    def _config(self) -> Iterator[str]:
        # A reflink would be counted twice in the cache's size, and a symlink would dangle once uv's cache is cleaned.
        yield _toml({**self.settings, "link-mode": "hardlink"})
        for position, index in enumerate(self.indexes):
            ours = {"name": f"repros{position}", "url": index.url, "default": index == self.indexes[-1]}
            yield "[[index]]\n" + _toml({**index.options, **ours})

    def _variables(self) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if _KEPT_VARIABLES.fullmatch(name)}
        for position, index in enumerate(self.indexes):
            # Neither on the command line, where other users could read them, nor in a file.
            for part, value in zip(("USERNAME", "PASSWORD"), index.credentials or (), strict=False):
                if value:
                    variables[f"UV_INDEX_REPROS{position}_{part}"] = value
        # pyenv's shims refuse to run any version but the selected one, so uv is shown the others.
        pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob("versions/3.[1-9][0-9].*/bin")
        path = os.pathsep.join([*os.get_exec_path(), *map(str, pyenv)])
        return variables | {"UV_CACHE_DIR": str(self.cache), "NO_COLOR": "1", "PATH": path}

    def __call__(self, *arguments: str | Path) -> str:
        """All that it printed."""
        self.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="repros-") as name:
            config = Path(name, "uv.toml")
            config.write_text("".join(self._config()), encoding="utf-8")
            command = [find_uv_bin(), "--config-file", config, *arguments]
            if self.stop:
                command = ["nice", "-n", "19", *command]
            done = processes.run(command, self._variables(), math.inf, folder=Path(name), stop=self.stop)
        if done.code != 0:
            how = "was stopped" if done.code is None else ending(done.code)
            raise NoAnswer(one_line(last_part(redacted(done.output), 1500)) or f"uv {how}")
        return done.output
