"""Choose a release's companions, and warn where the versions installed are not those of its date."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repros.harness.case import Package
from repros.releases.environments.indexes import Index, selection
from repros.releases.environments.indexes.release import Release, public_version
from repros.releases.environments.recipe import Pinned, Recipe

# torch imports these without declaring them, and old releases break on today's.
_UNDECLARED = ("numpy", "setuptools")


def _until(releases: Iterable[Release], date: datetime | None) -> list[Release]:
    return [each for each in releases if date is None or each.date is None or each.date <= date]


def _oldest_torchvision(index: Index, torch: Release) -> str:
    """Those before 0.3 name no torch, so a resolver settles for them when the right one is missing."""
    nightlies = []
    if day := torch.version.dev:
        nightlies = [each for each in index.releases("torchvision") if each.version.dev and each.version.dev <= day]
    return f"{nightlies[-1].version.base_version}.dev0" if nightlies else "0.3"


def pin(index: Index, release: Release, needs: Iterable[Package], pre: bool, named: Collection[str]) -> Pinned:
    """With those of `needs` that existed in the release's day. A variant that needs another is skipped."""
    date = release.cutoff
    names = {n.name for n in needs if _until(selection.eligible(index.releases(n.name), pre, n.since), date)}
    if release.package == "torch":
        home = index.settings.default if index.is_pytorch_index(release.index) else release.index
        names |= {name for name in _UNDECLARED if index.on(home, name) or index.on(release.index, name)}
    companions = sorted(name for name in names if canonicalize_name(name) not in named)
    undated = [name for name in companions if not any(each.date for each in _until(index.releases(name), date))]
    floors = [f"torchvision>={_oldest_torchvision(index, release)}"] if release.package == "torch" else []
    return Pinned(release, tuple(companions), tuple(undated), tuple(floors))


def _held_back(
    index: Index, wanted: Requirement, date: datetime | None, installed: Mapping[str, str], python: tuple[int, int]
) -> Iterator[str]:
    version = installed.get(canonicalize_name(wanted.name))
    is_limited_by_torch = wanted.name in (*_UNDECLARED, "torchvision", "triton")
    if version is None or wanted.url or is_limited_by_torch:
        return
    for newest in reversed(_until(selection.eligible(index.releases(wanted.name), pre=False), date)):
        if newest.version in wanted.specifier and newest.runs_on(python):
            if public_version(version) < newest.version:
                yield (
                    f"{wanted.name} {version} was installed, not {newest.version}: a dependency held it back. "
                    f"To see which, add --with {newest.pin}."
                )
            return


def warnings(index: Index, recipe: Recipe, installed: Mapping[str, str], python: tuple[int, int]) -> Iterator[str]:
    advice = "Use an index with upload times, or pin it with --with."
    for each in recipe.pinned:
        if each.release.date is None and (others := sorted(installed.keys() - {each.release.package})):
            names = ", ".join(each.companions or others[:3])
            yield f"No index has a date for {each.release}, so it got today's {names}, which may not suit it. {advice}"
        elif each.undated:
            names = ", ".join(each.undated)
            yield f"No {names} on the index is dated to the day of {each.release}, so the newest was used. {advice}"
        for name in each.companions:
            yield from _held_back(index, Requirement(name), each.release.cutoff, installed, python)
    for text in recipe.named:
        yield from _held_back(index, Requirement(text), None, installed, python)
