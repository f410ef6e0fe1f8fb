"""Which of torch's nightlies is the newest that can be used. A day's wheels are uploaded one by one."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from repros.base.errors import NoAnswer
from repros.releases.environments.indexes.release import Release, public_version
from repros.releases.environments.recipe import compile_pins
from repros.releases.environments.uv import Uv


def _installable(releases: Sequence[Release]) -> list[Release]:
    return [r for r in releases if r.version.is_devrelease and not r.yanked and r.runs_on(sys.version_info[:2])]


def newest_with_torchvision(uv: Uv, torch: Sequence[Release], torchvision: Sequence[Release]) -> Version | None:
    visions = {release.version.dev: release for release in _installable(torchvision)}
    both = [release for release in _installable(torch) if release.version.dev in visions]
    if not both:
        return None
    # That day's torchvision may have been built on the torch of the day before, which only its metadata says.
    wanted = [visions[both[-1].version.dev].pin, f"torch<={both[-1].version}"]
    options = ["--python", sys.executable, "--prerelease", "if-necessary"]
    with contextlib.suppress(NoAnswer), tempfile.TemporaryDirectory() as name:
        pins = dict(pin.split("==") for pin in compile_pins(uv, wanted, Path(name, "pins"), options))
        return public_version(pins["torch"])
    return both[-1].version
