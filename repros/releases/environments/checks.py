"""Check that an environment imports the releases that it was built for."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from repros.base import interpreters, processes, versions
from repros.base.errors import NoAnswer
from repros.base.text import last_part
from repros.releases.environments.cache import Entry
from repros.releases.environments.environment import Environment
from repros.releases.environments.indexes.release import Release

_SECONDS = 600
_EXECUTABLE_STACK = (
    "its wheel asks for an executable stack, which glibc 2.41 and later refuse. "
    "Use an older system such as Ubuntu 24.04, or set GLIBC_TUNABLES=glibc.rtld.execstack=2"
)


def _module_of(environment: Path, package: str) -> str | None:
    found = metadata.distributions(name=package, path=list(map(str, environment.glob("lib/*/site-packages"))))
    tops = {file.parts[0].removesuffix(".py") for each in found for file in each.files or () if file.suffix == ".py"}
    usual = package.replace("-", "_")
    return usual if usual in tops else min(filter(str.isidentifier, tops), default=None)


def _is_of(version: str, release: Release) -> bool:
    return versions.release(version) == versions.release(str(release.version))


def check_files(entry: Entry, release: Release) -> None:
    if (found := entry.distributions.get(release.package)) is None or not _is_of(found, release):
        entry.invalidate()  # a command has changed it, so it is built anew next time
        raise NoAnswer(f"the environment holds {release.package} {found}, not {release.version}")
    name = _module_of(entry.path, release.package)
    # `python -m` and `python -c` look in the working folder first.
    for path in filter(Path.is_file, [Path(f"{name}.py"), Path(f"{name}/__init__.py")] if name else []):
        raise NoAnswer(f"`import {name}` finds {path.absolute()}, not the environment's. Run from another folder.")


def check_imports(environment: Environment, releases: Sequence[Release]) -> dict[str, Any]:
    """Returns the environment's `builds`, `python` and `commit`."""
    modules = {name: each for each in releases if (name := _module_of(environment.path, each.package))}
    command = interpreters.command(environment.executable, "repros.releases.inside.import_check")
    done = processes.run([*command, environment.device, *modules], environment.variables, _SECONDS)
    if done.code is None:
        raise NoAnswer(f"importing it took over {_SECONDS} s")
    try:
        found = json.loads([line for line in done.output.splitlines() if line.startswith('{"')][-1])
    except (IndexError, ValueError):
        raise NoAnswer(f"importing it crashed ({done.code}): {last_part(done.output, 500)}") from None
    if problem := found.get("problem"):
        raise NoAnswer(f"{_EXECUTABLE_STACK} ({problem})" if "cannot enable executable stack" in problem else problem)
    builds = {each.package: environment.distributions[each.package] for each in releases}
    for name, version in found["versions"].items():
        if version[:1].isdigit() and not _is_of(version, modules[name]):
            raise NoAnswer(f"`import {name}` gives version {version}, not {modules[name].version}")
        if name == "torch" and version:  # only this names the CUDA build of a wheel from the default index
            builds[name] = version
    return {"builds": builds, "python": found["python"], "commit": found["commit"]}
