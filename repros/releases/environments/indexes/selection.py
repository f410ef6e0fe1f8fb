"""From what a user typed to releases."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from repros.base.errors import WrongCall
from repros.base.versions import within
from repros.releases.environments.indexes.release import Release, public_version


def eligible(releases: Sequence[Release], pre: bool, oldest: str | None = None) -> list[Release]:
    """What a range may hold. A yanked release or a pre-release can still be asked for by name."""
    return [
        release
        for release in releases
        if not release.yanked and (pre or not release.version.is_prerelease) and within(str(release.version), oldest)
    ]


def named(releases: Sequence[Release], text: str) -> Release:
    try:
        version = public_version(text)
    except InvalidVersion:
        raise WrongCall(f"{text!r} is not a version. Write one such as {releases[-1].version}.") from None
    for release in releases:
        if release.version == version:
            return release
    near = [r for r in releases if r.version < version][-2:] + [r for r in releases if r.version > version][:2]
    listed = ", ".join(str(release.version) for release in near)
    raise WrongCall(f"The index has no {releases[0].package} {text}. The nearest are {listed}.")


def choose(
    releases: Sequence[Release],
    text: str,
    pre: bool = False,
    oldest: str | None = None,
    unready: Container[Version] = (),
) -> list[Release]:
    """Versions, `minors` and `latest` add up. Specifiers narrow `minors` and `latest`, or else stand alone.

    Those in `unready` are chosen only by name.
    """
    words = [word for word in re.split(r"[\s,]+", re.sub(r"([<>=!~])\s+", r"\1", text)) if word]
    bounds = [word for word in words if word[0] in "<>=!~"] + [f"=={w}" for w in words if re.fullmatch(r"[\d.]+\*", w)]
    keywords = {"minors", "latest"} & set(words)
    try:
        specifier = SpecifierSet(",".join(bounds), prereleases=True)
    except InvalidSpecifier:
        raise WrongCall(f"{text!r} is not a version specifier. Write one such as '>=2.4,<2.8'.") from None
    pool = [release for release in eligible(releases, pre, oldest) if release.version in specifier]
    pool = [release for release in pool if release.version not in unready]
    chosen = pool.copy() if bounds and not keywords else []
    if "minors" in keywords:
        chosen += {release.version.release[:2]: release for release in pool}.values()
    if "latest" in keywords:
        chosen += pool[-1:]
    chosen += [named(releases, w) for w in words if w not in keywords and w not in bounds and f"=={w}" not in bounds]
    if not chosen:
        hint = "" if pre or not any(r.version.is_prerelease for r in releases) else ", or add --pre"
        raise WrongCall(
            f"No {releases[0].package} release matches {text!r}. "
            f"Give versions, a specifier such as '>=2.4', 'minors' or 'latest'{hint}."
        )
    return sorted({release.version: release for release in chosen}.values(), key=lambda release: release.version)


def between(
    releases: Sequence[Release], old: str | None, new: str | None, pre: bool, oldest: str | None
) -> list[Release]:
    """The range to bisect. An end that is not given is that of the supported range."""
    ends = {text: named(releases, text) for text in (old, new) if text}
    pool = {r.version: r for r in (*eligible(releases, pre, None if old else oldest), *ends.values())}
    inside = [
        pool[version]
        for version in sorted(pool)
        if (not old or version >= ends[old].version) and (not new or version <= ends[new].version)
    ]
    if len(inside) < 2:
        raise WrongCall(
            f"There are not two {releases[0].package} releases from {old or oldest or 'the first'} to "
            f"{new or 'the newest'}. Give an --old that comes before --new; nightlies need --pre."
        )
    return inside
