"""What goes into one environment, and the exact versions that uv resolves it to.

A release's **companions** are the libraries that the user did not name. They are resolved as of the release's date.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from repros.base.errors import NoAnswer
from repros.releases.environments.indexes.release import Release
from repros.releases.environments.pythons import Python
from repros.releases.environments.uv import Uv

_TIED_TO_TORCH = ("torch", "torchvision")


@dataclass(frozen=True)
class Pinned:
    release: Release
    companions: tuple[str, ...]
    undated: tuple[str, ...] = ()  # companions for which the index has no date that early
    floors: tuple[str, ...] = ()  # constraints, which install nothing


@dataclass(frozen=True)
class Recipe:
    pinned: tuple[Pinned, ...]  # the subject last, after the torch that is held fixed, if any
    named: tuple[str, ...]  # the user's requirements, which no date limits
    pre: bool
    torch_backend: str | None
    warnings: tuple[str, ...] = ()

    @property
    def subject(self) -> Release:
        return self.pinned[-1].release

    @property
    def requirements(self) -> list[str]:
        return [*(each for part in self.pinned for each in (part.release.pin, *part.companions)), *self.named]

    @property
    def uv_options(self) -> list[str]:
        return ["--torch-backend", self.torch_backend] if self.torch_backend else []


def compile_pins(uv: Uv, requirements: Iterable[str], output: Path, options: Sequence[str | Path]) -> list[str]:
    """Versions that `output` already holds are preferred."""
    wanted = output.with_suffix(".in")
    wanted.write_text("\n".join(requirements), encoding="utf-8")
    uv("pip", "compile", wanted, "--output-file", output, "--quiet", "--no-header", "--no-annotate", *options)
    return output.read_text(encoding="utf-8").splitlines()


def _resolve_on(uv: Uv, recipe: Recipe, python: Python, wheels_only: str) -> list[str]:
    """Resolve each release as of its date, then everything with no date but those versions preferred.

    A dependency thus moves past the date only when a package that is exempt from it needs that.
    """
    options = ["--python", python.request, "--only-binary", wheels_only]
    # Not "allow": --pre is for the subject, and for what only a pre-release satisfies.
    options += ["--prerelease", "if-necessary"] if recipe.pre else []
    preferred: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "held").write_text("\n".join(_TIED_TO_TORCH))
        (folder / "floors").write_text("\n".join(floor for part in recipe.pinned for floor in part.floors))
        options += ["--constraints", str(folder / "floors")]
        for position, part in enumerate(recipe.pinned):
            if (date := part.release.cutoff) is None:
                continue
            dated = ["--exclude-newer", date.isoformat()]
            dated += [f"--exclude-newer-package={name}=false" for name in (part.release.package, *part.undated)]
            dated += ["--excludes", str(folder / "held")] if position else []
            pins = compile_pins(uv, [part.release.pin, *part.companions], folder / str(position), options + dated)
            if len(recipe.pinned) == 1 and not recipe.named and not recipe.uv_options:
                return pins  # nothing is exempt, so a second pass would repeat them
            preferred = {Requirement(pin).name: pin for pin in pins} | preferred
        (folder / "all").write_text("\n".join(preferred.values()), encoding="utf-8")
        fresh = [f"--upgrade-package={Requirement(each).name}" for each in recipe.named]
        return compile_pins(uv, recipe.requirements, folder / "all", [*options, *fresh, *recipe.uv_options])


def _attempts(recipe: Recipe, pythons: Iterable[Python]) -> Iterator[tuple[Python, str]]:
    """Wheels for everything on any Python come before building a small package from source."""
    suitable = []
    for python in pythons:
        if all(part.release.runs_on(python.minor) for part in recipe.pinned):
            suitable.append(python)
            if Path(python.request).is_absolute() or len(suitable) == 1:  # a download is not worth a mere retry
                yield python, ":all:"
    for python in suitable:
        yield python, "torch,torchvision,numpy"


def resolve(uv: Uv, recipe: Recipe, pythons: Iterable[Python]) -> tuple[Python, list[str]]:
    """The first Python for which the whole recipe resolves, and the pinned requirements."""
    first_failure = None
    for python, wheels_only in _attempts(recipe, pythons):
        try:
            return python, _resolve_on(uv, recipe, python, wheels_only)
        except NoAnswer as failure:
            first_failure = first_failure or NoAnswer(f"it does not resolve on {python}: {failure}")
    wanted = " and ".join(str(part.release) for part in recipe.pinned)
    raise first_failure or NoAnswer(f"no Python at hand has a wheel of {wanted} for this platform. Try --python.")
