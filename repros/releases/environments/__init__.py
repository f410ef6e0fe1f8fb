"""Build, check and cache an environment for each release that a command needs."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from repros.base.errors import ReprosError, WrongCall
from repros.base.secrets import Secrets
from repros.base.text import redacted
from repros.base.versions import OLDEST_TORCH
from repros.harness.case import Package
from repros.releases.environments import companions, device, nightlies, pythons
from repros.releases.environments.builder import EXIT_RECORDER, Builder
from repros.releases.environments.cache import Cache, Entry, digest, os_errors_as_no_answer
from repros.releases.environments.checks import check_files, check_imports
from repros.releases.environments.environment import Environment
from repros.releases.environments.indexes import Index, selection, settings
from repros.releases.environments.indexes.release import Release
from repros.releases.environments.recipe import Recipe
from repros.releases.environments.uv import kept_settings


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
        return Secrets(word for pair in pairs if pair[1] for word in pair).words + ["--pre"] * self.pre


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise WrongCall(
            f"--with {redacted(text)!r} is not a requirement. Write one such as 'diffusers==0.36.0'."
        ) from None


class Environments:
    """The environments of one command, which are all for the same device."""

    def __init__(self, options: Options, on_status: Callable[[str], None] = lambda _: None) -> None:
        self.options, self.on_status = options, on_status
        self._named = {canonicalize_name(each.name): each for each in map(_requirement, options.named)}
        self.device = device.resolve(options.device)
        self.cache = Cache(options.cache_gb)
        self.index = Index(settings.read(options.indexes))
        uv = replace(self.cache.uv, settings=kept_settings(self.index.settings.uv))
        self.cache.folder("envs")
        python = pythons.requested(uv, options.python) if options.python else None
        self._builder = Builder(self.cache, self.index, uv, python, on_status)
        configured = os.environ.get("UV_TORCH_BACKEND") or self.index.settings.uv.get("torch-backend")
        self._backend = configured if options.torch_backend is None else options.torch_backend
        self._stop, self._background = threading.Event(), list[threading.Thread]()

    def __enter__(self) -> Environments:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        for thread in self._background:
            thread.join(5)  # enough to end uv and clean up. One that waits for another command's lock is abandoned

    @property
    def warnings(self) -> list[str]:
        """About the whole command."""
        unread = [f"Going on without an extra index of pip's. {why}" for why in self.index.unreadable.values()]
        return list(filter(None, [self.device.warning, *unread]))

    def releases(self, package: str) -> list[Release]:
        if canonicalize_name(package) in self._named:
            raise WrongCall(f"--with cannot name {package}, whose version this command sets. Leave it out.")
        return self._listed(package)

    def torch_releases(self, versions: str) -> list[Release]:
        releases = self.releases("torch")
        return selection.choose(releases, versions, self.options.pre, OLDEST_TORCH, self._without_torchvision(releases))

    def _without_torchvision(self, torch: Sequence[Release]) -> set[Version]:
        """The last nightlies, if they have no torchvision yet."""
        if not (self.options.pre and torch[-1].version.is_devrelease):
            return set()
        with os_errors_as_no_answer(), self.cache.write_lock():
            uv = self._builder.with_indexes(["torch", "torchvision"])
            newest = nightlies.newest_with_torchvision(uv, torch, self.index.releases("torchvision"))
        return {each.version for each in torch if newest and each.version.is_devrelease and each.version > newest}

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
        pinned = tuple(companions.pin(self.index, *part, self.options.pre, self._named) for part in parts)
        recipe, torch = Recipe(pinned, tuple(self.options.named), self.options.pre, self._backend), held or subject
        # With a backend, uv takes torch from PyTorch's index of stable releases, whatever other index it is given.
        is_elsewhere = torch.index in self.index.settings.given or torch.version.is_prerelease
        if self._backend and torch.package == "torch" and is_elsewhere:
            warning = f"The torch backend {self._backend} is not used: torch comes from {torch.index.url}"
            return replace(recipe, torch_backend=None, warnings=(warning,))
        return recipe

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
            # Any error comes again, and is reported, when the environment is opened.
            with (
                contextlib.suppress(ReprosError, OSError),
                self.cache.use(self.key(recipe), partial(quiet.build, recipe)),
            ):
                pass

        self._background.append(threading.Thread(target=build, daemon=True))
        self._background[-1].start()

    def _checked(self, entry: Entry, recipe: Recipe) -> Environment:
        """Importing torch takes seconds, so that is checked once per device. The files are checked every time."""
        releases = [each.release for each in recipe.pinned]
        for release in releases:
            check_files(entry, release)
        notes = entry.notes or {"checks": {}, "warnings": []}
        warnings = [*self.warnings, *recipe.warnings, *notes["warnings"]]
        environment = Environment(entry.path, self.device.type, distributions=entry.distributions, warnings=warnings)
        if (device_key := digest(self.device.type, self.device.identity)) not in notes["checks"]:
            self.on_status(f"checking {recipe.subject}")
            notes["checks"][device_key] = check_imports(environment, releases)
            entry.record(notes)
        return replace(environment, **notes["checks"][device_key])

    @contextlib.contextmanager
    def open(
        self,
        release: Release,
        needs: Collection[Package] = (),
        held: Release | None = None,
        then: Release | None = None,
    ) -> Iterator[Environment]:
        """Raises `NoAnswer` if it cannot be built, or cannot run on the device. That of `then` is built meanwhile."""
        recipe = self.recipe(release, needs, held)
        with os_errors_as_no_answer(), self.cache.use(self.key(recipe), partial(self._builder.build, recipe)) as entry:
            if then:
                self._build_ahead(self.recipe(then, needs, held))
            environment = self._checked(entry, recipe)
            self.on_status(f"running on {release}")
            yield environment
