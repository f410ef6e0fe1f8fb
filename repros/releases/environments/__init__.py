"""From what the user asked for to environments of other releases, built, checked and lent."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from repros.base.errors import ReprosError, WrongCall
from repros.base.text import redacted
from repros.base.versions import OLDEST_TORCH
from repros.harness.case import Package
from repros.releases.environments import companions, device, nightlies, pythons
from repros.releases.environments.builder import EXIT_RECORDER, Builder
from repros.releases.environments.cache import Cache, Entry, digest, our_trouble
from repros.releases.environments.environment import Environment
from repros.releases.environments.indexes import Index, selection, settings
from repros.releases.environments.indexes.release import Release
from repros.releases.environments.inspection import look_inside
from repros.releases.environments.recipe import Recipe
from repros.releases.environments.uv import Untestable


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


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise WrongCall(
            f"--with {redacted(text)!r} is not a requirement. Write one such as 'diffusers==0.36.0'."
        ) from None


class Environments:
    """Builds and lends environments for one command, all for the same device."""

    def __init__(self, options: Options, on_status: Callable[[str], None] = lambda _: None) -> None:
        self.options, self.on_status = options, on_status
        self._named = {canonicalize_name(each.name): each for each in map(_requirement, options.named)}
        self.device = device.resolve(options.device)
        self.cache = Cache(options.cache_gb)
        self.index = Index(settings.read(options.indexes))
        uv = replace(self.cache.uv, users=self.index.settings.uv)
        self.cache.folder("envs")
        python = pythons.requested(uv, options.python) if options.python else None
        self._builder = Builder(self.cache, self.index, uv, python, on_status)
        configured = os.environ.get("UV_TORCH_BACKEND") or self.index.settings.uv.get("torch-backend")
        self._backend = configured if options.torch_backend is None else options.torch_backend
        self._backend_warning = ""
        self._stop, self._background = threading.Event(), list[threading.Thread]()

    def __enter__(self) -> Environments:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        for thread in self._background:
            thread.join(5)  # time to end uv and clear up; one that waits for another command's lock is left

    @property
    def warnings(self) -> list[str]:
        """About the whole command."""
        unread = [f"Going on without an extra index of pip's. {why}" for why in self.index.unreadable.values()]
        return list(filter(None, [self.device.warning, self._backend_warning, *unread]))

    def releases(self, package: str) -> list[Release]:
        if canonicalize_name(package) in self._named:
            raise WrongCall(f"--with cannot name {package}, whose version this command sets. Leave it out.")
        return self._listed(package)

    def torch_releases(self, versions: str) -> list[Release]:
        releases = self.releases("torch")
        return selection.choose(releases, versions, self.options.pre, OLDEST_TORCH, self._unready(releases))

    def _unready(self, torch: Sequence[Release]) -> set[Version]:
        """The last nightlies, if they have no torchvision yet."""
        if not (self.options.pre and torch[-1].version.is_devrelease):
            return set()
        with our_trouble(), self.cache.changing():
            uv = self._builder.with_indexes(["torch", "torchvision"])
            newest = nightlies.newest_with_torchvision(uv, torch, self.index.releases("torchvision"))
        return {
            each.version for each in torch if newest and each.version.is_devrelease and each.version > newest.version
        }

    def one_torch(self, version: str) -> Release:
        first, *others = self.torch_releases(version)
        if others:
            raise WrongCall(f"--torch {version!r} names {len(others) + 1} releases here. Name one, or 'latest'.")
        return first

    def _listed(self, package: str) -> list[Release]:
        if found := self.index.releases(package):
            return found
        raise WrongCall(f"The index has no package named {package!r}. Check the name, or add --index.")

    def recipe(self, subject: Release, needs: Iterable[Package] = (), held: Release | None = None) -> Recipe:
        wanted = {need for need in needs if canonicalize_name(need.name) not in ("torch", subject.package)}
        tied = {need for need in wanted if held and need.name == "torchvision"}
        parts = [(held, tied), (subject, wanted - tied)] if held else [(subject, wanted)]
        anchors = [companions.anchor(self.index, *part, self.options.pre, self._named) for part in parts]
        return Recipe(tuple(anchors), tuple(self.options.named), self.options.pre, self._backend_for(held or subject))

    def _backend_for(self, torch: Release) -> str | None:
        """With a backend, uv takes torch from PyTorch's index of stable releases, whatever other index it is given."""
        is_elsewhere = torch.index in self.index.settings.given or torch.version.is_prerelease
        if self._backend and torch.package == "torch" and is_elsewhere:
            self._backend_warning = f"The torch backend {self._backend} is not used: torch comes from {torch.index.url}"
            return None
        return self._backend

    def key(self, recipe: Recipe) -> str:
        # `--with diffusers` means the newest, so a new release must make a new environment.
        newest = [
            [str(r.version) for r in self._listed(name) if not r.yanked and r.version in each.specifier][-1:]
            for name, each in self._named.items()
            if not each.url
        ]
        indexes = self.index.settings.first, self.index.settings.pooled
        return digest(recipe.requirements, newest, recipe.uv_options, self._builder.python, indexes, EXIT_RECORDER)

    def _build_ahead(self, recipe: Recipe) -> None:
        quiet = replace(self._builder, uv=replace(self._builder.uv, stop=self._stop), on_status=lambda _: None)

        def build() -> None:
            # Whatever goes wrong does so again, and is told, when the environment is opened.
            with contextlib.suppress(ReprosError, OSError):
                self.cache.prepare(self.key(recipe), partial(quiet.build, recipe))

        self._background.append(threading.Thread(target=build, daemon=True))
        self._background[-1].start()

    def _checked(self, entry: Entry, recipe: Recipe) -> Environment:
        """Importing torch takes seconds, so that check is made once per device; the cheap one every time."""
        notes = entry.notes or {"checks": {}, "warnings": []}
        environment = Environment(entry.path, self.device.type, distributions=dict(entry.distributions))
        device_key = digest(self.device.type, self.device.identity)
        is_new = device_key not in notes["checks"]
        if is_new:
            self.on_status(f"checking {recipe.subject}")
        pins = [anchor.release.pin for anchor in recipe.anchors]
        found = look_inside(
            environment.executable, environment.variables, self.device.type if is_new else "metadata", pins
        )
        if "problem" in found:
            if found.get("is_changed"):  # by a command; build it anew next time
                entry.condemn()
            raise Untestable(found["problem"])
        if is_new:
            notes["checks"][device_key] = found
            entry.record(notes)
        return replace(environment, warnings=[*self.warnings, *notes["warnings"]], **notes["checks"][device_key])

    @contextlib.contextmanager
    def open(self, recipe: Recipe, following: Recipe | None = None) -> Iterator[Environment]:
        """Raises `Untestable` if it cannot be built, or cannot run on the device. `following` is built meanwhile."""
        with self.cache.use(self.key(recipe), partial(self._builder.build, recipe)) as entry:
            if following:
                self._build_ahead(following)
            yield self._checked(entry, recipe)
