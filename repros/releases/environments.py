"""Real environments for other releases, built by uv."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from repros import files, interpreters
from repros.errors import WrongCall
from repros.harness.case import Package
from repros.releases import device, processes, pythons, selection
from repros.releases.cache import GB, Cache, Entry
from repros.releases.index import Index, Release
from repros.releases.index_settings import index_urls, redacted
from repros.releases.recipe import Anchor, Recipe, cutoff, resolve
from repros.releases.uv import Untestable
from repros.versions import OLDEST_TORCH

# torch imports these without declaring them, and old releases break on today's.
_UNDECLARED = ("numpy", "setuptools")
_CHECK_SECONDS = 600


@dataclass(frozen=True)
class Options:
    """How environments are built, as the user asked."""

    device: str = "auto"
    named: Sequence[str] = ()
    indexes: Sequence[str] = ()
    pre: bool = False
    torch_backend: str | None = None
    python: str | None = None
    cache_gb: float | None = None

    def arguments(self) -> list[str]:
        """The flags that would build the same environments again."""
        pairs = [("--with", each) for each in self.named] + [("--index", each) for each in self.indexes]
        pairs += [("--torch-backend", self.torch_backend or ""), ("--python", self.python or "")]
        return [redacted(word) for pair in pairs if pair[1] for word in pair] + ["--pre"] * self.pre


@dataclass(frozen=True)
class Environment:
    path: Path
    device: str
    builds: dict[str, str] = field(default_factory=dict)
    python: str = ""
    commit: str = ""  # torch's

    @property
    def executable(self) -> Path:
        return self.path / "bin" / "python"

    @property
    def variables(self) -> dict[str, str]:
        """The caller's, with this environment first on PATH and no way back to the caller's packages."""
        variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")}
        own = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
        path = [folder for folder in os.get_exec_path() if Path(folder) != own]
        variables |= {"PATH": os.pathsep.join([str(self.path / "bin"), *path]), "VIRTUAL_ENV": str(self.path)}
        variables |= {"PYTHONNOUSERSITE": "1", "REPROS_DEVICE": self.device}
        return variables | ({"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {})


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise WrongCall(f"--with {text!r} is not a requirement. Write one such as 'diffusers==0.36.0'.") from None


def _estimate(recipe: Recipe, pins: Sequence[str]) -> int:
    """Bytes that an install may take: the index gives wheel sizes, but not those of their dependencies."""
    largest = sum(max(file.size or 0 for file in anchor.release.files) for anchor in recipe.anchors)
    return 7 * GB if any(pin.startswith("nvidia-") for pin in pins) else 4 * largest


def _look_inside(environment: Environment, recipe: Recipe, how: str) -> dict[str, Any]:
    command = interpreters.command(environment.executable, "repros.releases.inside")
    command += [how, *(anchor.release.pin for anchor in recipe.anchors)]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        code = processes.run(command, environment.variables, _CHECK_SECONDS, stdout=stdout, stderr=stderr)
        if code is None:
            raise Untestable(f"importing it took over {_CHECK_SECONDS} s")
        stdout.seek(0)
        stderr.seek(0)
        try:
            found: dict[str, Any] = json.loads(stdout.read().splitlines()[-1])
        except (IndexError, ValueError):
            raise Untestable(f"importing it crashed ({code}): {files.decode(stderr.read())[-500:]}") from None
    if "problem" in found:
        raise Untestable(found["problem"])
    return found


class Environments:
    """Builds and lends environments for one command, all for the same device."""

    def __init__(self, options: Options, on_status: Callable[[str], None] = lambda _: None) -> None:
        self.options, self.on_status = options, on_status
        self._named = {canonicalize_name(each.name): each for each in map(_requirement, options.named)}
        self.device = device.resolve(options.device)
        self.cache = Cache(options.cache_gb)
        self.index = Index(index_urls(options.indexes))
        self._uv = replace(self.cache.uv, indexes=self.index.urls)
        self.cache.folder("envs")
        self._python = pythons.requested(self._uv, options.python) if options.python else None
        self._backend = options.torch_backend or os.environ.get("UV_TORCH_BACKEND")

    def releases(self, package: str) -> list[Release]:
        if canonicalize_name(package) in self._named:
            raise WrongCall(f"--with cannot name {package}, whose version this command sets. Leave it out.")
        return self._listed(package)

    def torch_releases(self, versions: str) -> list[Release]:
        return selection.choose(self.releases("torch"), versions, self.options.pre, OLDEST_TORCH)

    def one_torch(self, version: str) -> Release:
        first, *others = self.torch_releases(version)
        if others:
            raise WrongCall(f"--torch {version!r} names {len(others) + 1} releases here. Name one, or 'latest'.")
        return first

    def _listed(self, package: str) -> list[Release]:
        if found := self.index.releases(package):
            return found
        raise WrongCall(f"The index has no package named {package!r}. Check the name, or add --index.")

    def _companions(self, release: Release, needs: Iterable[Package]) -> tuple[str, ...]:
        """Those of `needs` that existed in the release's day. A variant that needs another is skipped."""
        date = cutoff(release)
        names = {
            need.name
            for need in needs
            for each in selection.eligible(self.index.releases(need.name), self.options.pre, need.since)
            if date is None or each.date is None or each.date <= date
        }
        if release.package == "torch":
            names |= {name for name in _UNDECLARED if self.index.releases(name, on=release.index)}
        return tuple(sorted(name for name in names if canonicalize_name(name) not in self._named))

    def recipe(self, subject: Release, needs: Iterable[Package] = (), held: Release | None = None) -> Recipe:
        wanted = {need for need in needs if canonicalize_name(need.name) not in ("torch", subject.package)}
        tied = {need for need in wanted if held and need.name == "torchvision"}
        anchors = [Anchor(held, self._companions(held, tied))] if held else []
        anchors.append(Anchor(subject, self._companions(subject, wanted - tied)))
        return Recipe(tuple(anchors), tuple(self.options.named), self.options.pre, self._backend)

    def key(self, recipe: Recipe) -> str:
        # `--with diffusers` means the newest, so a new release must make a new environment.
        newest = [
            [str(r.version) for r in self._listed(name) if not r.yanked and r.version in each.specifier][-1:]
            for name, each in self._named.items()
            if not each.url
        ]
        return digest(
            recipe.requirements, newest, recipe.uv_options, self._python, list(map(redacted, self.index.urls))
        )

    def _build(self, recipe: Recipe, path: Path) -> dict[str, Any]:
        self.on_status(f"resolving {recipe.subject}")
        python, pins = resolve(self._uv, recipe, [self._python] if self._python else pythons.candidates(self._uv))
        self.cache.make_room(_estimate(recipe, pins))
        self.on_status(f"installing {recipe.subject} on {python}")
        try:
            self._uv("venv", "--quiet", "--no-project", "--python", python.request, path)
            options = ["--quiet", "--no-deps", "--python", str(path), *recipe.uv_options]
            self._uv("pip", "install", *options, "--requirements", "-", stdin="\n".join(pins))
        except Untestable as failure:
            raise Untestable(f"it does not install on {python}: {failure}") from None
        return {"requirements": list(map(redacted, recipe.requirements)), "python": str(python), "checks": {}}

    def _checked(self, entry: Entry, recipe: Recipe) -> Environment:
        """Importing torch takes seconds, so that check is made once per device; the cheap one every time."""
        environment, notes = Environment(entry.path, self.device.type), entry.notes or {"checks": {}}
        device_key = digest(self.device)
        is_new = device_key not in notes["checks"]
        if is_new:
            self.on_status(f"checking {recipe.subject}")
        try:
            found = _look_inside(environment, recipe, self.device.type if is_new else "metadata")
        except Untestable as problem:
            if "environment holds" in str(problem):  # a command changed it; build it anew next time
                entry.condemn()
            raise
        if is_new:
            notes["checks"][device_key] = found
            entry.record(notes)
        return replace(environment, **notes["checks"][device_key])

    @contextlib.contextmanager
    def open(self, recipe: Recipe) -> Iterator[Environment]:
        """Raises `Untestable` if it cannot be built, or cannot run on the device."""
        with self.cache.use(self.key(recipe), lambda path: self._build(recipe, path)) as entry:
            yield self._checked(entry, recipe)
