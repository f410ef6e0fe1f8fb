"""Find the release at which a case or a command changed its behaviour."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from repros import files
from repros.catalog.trial import Trial
from repros.errors import NoAnswer
from repros.releases.command import Command, Reading
from repros.releases.environments import Environment, Environments
from repros.releases.index import Release
from repros.releases.matrix import needs_of, suite_in
from repros.releases.search import NEW, OLD, UNTESTABLE, search


@dataclass(frozen=True)
class Probe:
    version: str
    verdict: str
    build: str
    device: str
    detail: str
    seconds: float
    date: str
    python: str
    commit: str
    log: str


@dataclass
class Finding:
    """The fields of a bisection's JSON file."""

    package: str
    status: str = "error"
    last_old: str | None = None
    first_new: str | None = None
    untested_between: list[str] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    summary: str = "The bisection stopped before it finished."

    def probe(self, version: str | None) -> Probe:
        return next(probe for probe in self.probes if probe.version == version)


class Variant:
    """A variant as a subject: judged by its outcome, in the first setup that the oldest release can run."""

    def __init__(self, trials: Sequence[Trial], timeout: float) -> None:
        self.trials, self._timeout = trials, timeout

    def read(self, environment: Environment, log: Path) -> Reading:
        with suite_in(environment, self._timeout, "fresh") as suite:
            for trial in self.trials:
                result = suite.run(trial)
                if result.unanswered:  # no reason to move on to another setup
                    raise NoAnswer(result.detail)
                if result.outcome != "skipped":
                    self.trials = [trial]
                    break
            files.write_text(
                log, f"{suite.machine}\n{result.name}: {result.outcome}\n{result.detail}\n{result.traceback}"
            )
        detail = f"{result.outcome}: {result.detail.partition(' Hint:')[0]}"
        warning = f"this is an error and not the case's own failure: {result.detail}" * (result.outcome == "error")
        return Reading(None if result.outcome == "skipped" else result.outcome, detail, warning)


@dataclass
class Bisection:
    environments: Environments
    subject: Variant | Command
    releases: Sequence[Release]
    held: Release | None = None
    repeat: int = 1
    on_start: Callable[[Release, int], None] = lambda release, steps_left: None
    on_probe: Callable[[Finding], None] = lambda _: None

    def __post_init__(self) -> None:
        self.finding = Finding(self.releases[0].package)
        self.logs = Path(tempfile.mkdtemp(prefix="bisect-", dir=self.environments.cache.folder("logs")))
        self._needs = needs_of(self.subject.trials) if isinstance(self.subject, Variant) else set()
        self._ends: list[Reading] = []  # the old end's, then the new end's

    def _read(self, environment: Environment, log: Path) -> Reading:
        logs = [log, *(log.with_suffix(f".{turn}.log") for turn in range(2, self.repeat + 1))]
        readings = [self.subject.read(environment, each) for each in logs]
        if len(states := Counter(reading.state for reading in readings)) == 1:
            return readings[0]
        seen = ", ".join(f"{count} x {state or UNTESTABLE}" for state, count in states.items())
        return Reading(None, f"flaky: {seen}", f"the subject is flaky ({seen}), so other probes may have been luck")

    def _verdict(self, release: Release, reading: Reading) -> str:
        if reading.warning:
            self.finding.warnings.append(f"{release}: {reading.warning}")
        if reading.state is None:
            return UNTESTABLE
        if len(self._ends) < 2:
            self._ends.append(reading)
        for verdict, end in zip((OLD, NEW), self._ends, strict=False):
            if reading.state == end.state:
                if reading.last_words != end.last_words:
                    self.finding.warnings.append(
                        f"{release} was counted as {verdict}, but its output ends differently ({reading.detail}). "
                        "If that is another failure, use --match."
                    )
                return verdict
        self.finding.warnings.append(f"{release} behaves like neither end, so it was not counted: {reading.detail}")
        return UNTESTABLE

    def _probe(self, index: int, steps_left: int) -> str:
        release = self.releases[index]
        self.on_start(release, steps_left)
        log = self.logs / f"{release.package}-{release.version}.log"
        start = time.perf_counter()
        environment = Environment(Path(), self.environments.device.type)
        try:
            with self.environments.open(self.environments.recipe(release, self._needs, self.held)) as environment:
                self.environments.on_status(f"running on {release}")
                reading = self._read(environment, log)
        except NoAnswer as error:
            reading = Reading(None, str(error))
            files.write_text(log, f"{error}\n")
        probe = Probe(
            version=str(release.version),
            verdict=self._verdict(release, reading),
            build=environment.builds.get(release.package, ""),
            device=environment.device,
            detail=reading.detail,
            seconds=round(time.perf_counter() - start, 3),
            date=release.date.date().isoformat() if release.date else "",
            python=environment.python,
            commit=environment.commit if release.package == "torch" else "",
            log=str(log),
        )
        self.finding.probes.append(probe)
        self.on_probe(self.finding)
        if probe.verdict == NEW and all(end.failed for end in self._ends):
            raise _BothEndsFail
        return probe.verdict

    def run(self) -> Finding:
        finding = self.finding
        try:
            boundary = search(len(self.releases), self._probe)
        except _BothEndsFail:
            finding.summary = "The two ends fail in different ways. Say which failure you mean with --match."
            return finding
        if boundary is not None:
            finding.last_old = str(self.releases[boundary.last_old].version)
            finding.first_new = str(self.releases[boundary.first_new].version)
            finding.untested_between = [str(self.releases[index].version) for index in boundary.hidden]
            finding.status = "ambiguous" if boundary.hidden else "found"
        elif len(self._ends) == 2:
            finding.untested_between = [probe.version for probe in finding.probes if probe.verdict == UNTESTABLE]
            finding.untested_between.sort(key=Version)
            finding.status = "ambiguous" if finding.untested_between else "no-change"
        else:
            finding.summary = "Fewer than two releases could be tested. See why above, or widen the range."
        return finding


class _BothEndsFail(Exception):
    """Without --match there is no telling which of two failures the user is after."""
