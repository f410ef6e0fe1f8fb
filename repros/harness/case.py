"""A case as data: its variants, where they run and what each is expected to do."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from repros.base.versions import release, within
from repros.harness.setups import Setup
from repros.harness.signatures import Signature

Training = Callable[..., None]  # takes a Run
NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def _check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a usable name: use lower-case letters, digits and hyphens")


@dataclass(frozen=True)
class Package:
    """A package that a variant needs. `module` is imported once, ahead of the ranks."""

    name: str
    since: str | None = None
    module: str | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.since} or later" if self.since else self.name


@dataclass(frozen=True)
class Fails:
    """Expect `signature` from release `since` of `package` up to, but not in, `before`.

    `where` narrows that by any field of the setup, or by `device`. `finding` is the kind that `explain` must find.
    `step` is the first that goes wrong. `seen_on` names the only release that was tried, in place of a range.
    `blames=False` is for a line that `explain` cannot see, as in compiled code: it must then blame no other line.
    """

    signature: Signature
    since: str | None = None
    before: str | None = None
    package: str = "torch"
    where: Mapping[str, object] = field(default_factory=dict)
    finding: str | None = None
    step: int | None = None
    seen_on: str | None = None
    blames: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.signature, Signature):
            raise ValueError(f"Fails takes a signature such as Raises(...), not {self.signature!r}")
        for bound in filter(None, (self.since, self.before, self.seen_on)):
            release(bound)
        if self.step is not None and (not isinstance(self.step, int) or self.step < 0):
            raise ValueError(f"step= counts from 0, and cannot be {self.step!r}")
        if self.step is not None and self.signature.ends_process:
            raise ValueError("a hang or a crash is told by its line, and takes no step=")
        if unknown := set(self.where) - {"device", *vars(Setup())}:
            raise ValueError(f"where= takes device or a field of Setup, not {sorted(unknown)}")

    def covers(self, setup: Setup, device: str) -> bool:
        facts = {"device": device, **vars(setup)}
        return all(facts[name] == value for name, value in self.where.items())

    def affects(self, packages: Mapping[str, str]) -> bool:
        return self.package in packages and within(packages[self.package], self.since, self.before)

    @property
    def names_releases(self) -> bool:
        return bool(self.since or self.before or self.seen_on)

    @property
    def releases(self) -> str:
        if self.seen_on:
            return f"{self.package} {self.seen_on} (no other tried)"
        bounds = [f"{sign}{version}" for sign, version in ((">=", self.since), ("<", self.before)) if version]
        return f"{self.package}{','.join(bounds)}" if bounds else f"every {self.package}"

    @property
    def expectation(self) -> str:
        return str(self.signature) if self.step is None else f"in step {self.step}, {self.signature}"


@dataclass(frozen=True)
class Variant:
    """One way to run a case. It is expected clean wherever none of `fails` applies."""

    role: str
    name: str
    summary: str
    train: Training
    setups: Sequence[Setup]
    fails: Sequence[Fails] = ()
    reference: Training | None = None  # None means the case's
    needs: Sequence[Package] = ()
    cuda_only: bool = False
    compare_buffers: bool | None = None  # None means the case's
    fresh: bool = False  # it needs processes that have run nothing else
    candidate: bool = False  # it needs a device that it has never run on, so it runs only when asked for

    def __post_init__(self) -> None:
        _check_name(self.name)
        for setup in self.setups:
            setup.check()
        if not self.setups or len({setup.id for setup in self.setups}) < len(self.setups):
            raise ValueError(f"variant {self.name} needs a list of setups, each named once")
        if not all(isinstance(fails, Fails) for fails in self.fails):
            raise ValueError(f"variant {self.name} must wrap each signature in Fails(...)")
        for fails, setup in itertools.product(self.fails, self.setups):
            if fails.covers(setup, "cpu") or fails.covers(setup, "cuda"):
                fails.signature.check(setup)
        if self.role == "failure" and not self.fails:
            raise ValueError(f"failure {self.name} needs a signature: add [Fails(...)]")
        if self.role == "fix" and self.fails:
            raise ValueError(f"fix {self.name} may not be expected to fail: make it a control")

    def expected_failure(self, setup: Setup, device: str, packages: Mapping[str, str]) -> Fails | None:
        return next((f for f in self.fails if f.covers(setup, device) and f.affects(packages)), None)


failure = partial(Variant, "failure")
fix = partial(Variant, "fix")
control = partial(Variant, "control")


@dataclass(frozen=True)
class Case:
    """One public report. Its file's docstring gives the cause."""

    name: str
    title: str
    report: str
    reference: Training  # the same mathematics with no in-place write; run with no DDP or checkpoint
    variants: Sequence[Variant]
    well_conditioned: bool = False  # also judge against float64
    clues: Sequence[str] = ()  # words in a traceback that point to this case
    compare_buffers: bool = False  # they must always be finite; this also compares them with the reference's
    # Parts of other messages that this fault leads to, such as a watchdog's. All parts of a tuple must appear.
    symptoms: Sequence[str | tuple[str, ...]] = ()
    tell: str = ""  # how to tell this cause from others with the same message
    frequency: int = 1  # among those causes: 1 is rare, 2 is common, 3 is the usual one

    def __post_init__(self) -> None:
        _check_name(self.name)
        names = [variant.name for variant in self.variants]
        if len(set(names)) < len(names):
            raise ValueError(f"case {self.name} uses a variant name twice: rename one")
        if not any(v.name == "reported" and v.role == "failure" for v in self.variants):
            raise ValueError(f'case {self.name} needs a variant failure("reported", ...)')

    @property
    def is_candidate(self) -> bool:
        return self.variant("reported").candidate

    def variant(self, name: str) -> Variant:
        return next(variant for variant in self.variants if variant.name == name)
