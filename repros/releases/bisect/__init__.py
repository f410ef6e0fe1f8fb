"""Find the release at which a subject changed its behaviour, and confirm it."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repros.base.errors import NoAnswer
from repros.base.text import count
from repros.releases.bisect.conclusion import FLAKY, Conclusion, Probe, quoted
from repros.releases.environments import Environments
from repros.releases.environments.cache import os_errors_as_no_answer
from repros.releases.environments.indexes.release import Release
from repros.releases.search import NEW, OLD, UNTESTABLE, Boundary, next_probe, search
from repros.releases.subjects import Behaviour, Subject


def new_log_folder(environments: Environments) -> Path:
    with os_errors_as_no_answer():
        return Path(tempfile.mkdtemp(prefix="bisect-", dir=environments.cache.folder("logs")))


def _overall(runs: Sequence[Behaviour]) -> Behaviour:
    """What a release did, if all its runs agree."""
    kinds = Counter(run.kind for run in runs)
    if len(kinds) == 1:
        return runs[0]
    details = {run.kind: run.detail for run in reversed(runs)}
    seen = "; ".join(f"{times} of {len(runs)} runs: {details[kind]}" for kind, times in kinds.items())
    if len(kinds.keys() - {None}) == 1:  # no run contradicts another
        return Behaviour(None, f"not every run gave an answer: {seen}")
    return Behaviour(None, FLAKY + seen, f"the subject is flaky ({seen}), so other probes may have been luck")


class _BothEndsFail(Exception):
    """Without --match there is no telling which of two failures the user means."""


@dataclass
class Bisection:
    environments: Environments
    subject: Subject
    releases: Sequence[Release]
    logs: Path
    held: Release | None = None
    repeat: int = 1
    on_start: Callable[[Release, int], None] = lambda release, steps_left: None  # 0 steps: a side is run again
    on_probe: Callable[[Probe], None] = lambda _: None
    confirm: int | None = None  # in place of the subject's own number

    def __post_init__(self) -> None:
        self.conclusion = Conclusion(self.releases[0].package)
        with os_errors_as_no_answer():
            self.logs.mkdir(exist_ok=True)
        self._ends: list[Behaviour] = []  # the old end's, then the new end's
        self._probes: dict[int, Probe] = {}
        self._runs: dict[int, list[Behaviour]] = defaultdict(list)

    def _warn(self, warning: str) -> None:
        if warning not in self.conclusion.warnings:
            self.conclusion.warnings.append(warning)

    def _following(self, index: int) -> Release | None:
        """The release to install meanwhile: the next one, unless that depends on what this probe shows."""
        if len(self._ends) == 2:
            return None
        verdicts = {each: probe.verdict for each, probe in self._probes.items()}
        step = next_probe(len(self.releases), verdicts | {index: NEW if self._ends else OLD})
        return self.releases[step[0]] if step else None

    def _run(self, index: int, times: int) -> Behaviour:
        """Run a release so many more times, and return its behaviour over all its runs so far."""
        release, probe, runs = self.releases[index], self._probes[index], self._runs[index]
        start = time.perf_counter()

        def next_log() -> Path:
            return Path(probe.log).with_suffix(f".{len(runs) + 1}.log" if runs else ".log")

        try:
            with self.environments.open(release, self.subject.needs, self.held, self._following(index)) as environment:
                probe.build, probe.python = environment.builds.get(release.package, ""), environment.python
                probe.commit = environment.commit if release.package == "torch" else ""
                for warning in environment.warnings:
                    self._warn(warning)
                for _ in range(times):
                    runs.append(self.subject.run_once(environment, next_log()))
        except NoAnswer as error:
            with contextlib.suppress(OSError), next_log().open("a", encoding="utf-8", errors="replace") as log:
                print(error, file=log)
            runs.append(Behaviour(None, str(error)))
        behaviour = _overall(runs)
        probe.detail, probe.runs = behaviour.detail, len(runs)
        probe.seconds = round(probe.seconds + time.perf_counter() - start, 3)
        if behaviour.warning:
            self._warn(f"{release}: {behaviour.warning}")
        return behaviour

    def _verdict(self, release: Release, behaviour: Behaviour) -> str:
        if behaviour.kind is None:
            return UNTESTABLE
        if len(self._ends) < 2:
            self._ends.append(behaviour)
        for verdict, end in zip((OLD, NEW), self._ends, strict=False):
            if behaviour.kind == end.kind:
                if behaviour.last_words != end.last_words:
                    self._warn(
                        f"{release} was counted as {verdict}, but its output ends differently ({behaviour.detail}). "
                        "If that is another failure, use --match."
                    )
                return verdict
        self._warn(f"{release} behaves like neither end, so it was not counted: {behaviour.detail}")
        return UNTESTABLE

    def _probe(self, index: int, steps_left: int) -> str:
        release = self.releases[index]
        self.on_start(release, steps_left)
        date = release.date.date().isoformat() if release.date else ""
        log = self.logs / f"{release.package}-{release.version}.log"
        probe = self._probes[index] = Probe(str(release.version), "", date, self.environments.device.type, str(log))
        probe.verdict = self._verdict(release, self._run(index, self.repeat))
        self.conclusion.probes.append(probe)
        self.on_probe(probe)
        if probe.verdict == NEW and all(end.is_failure for end in self._ends):
            raise _BothEndsFail
        return probe.verdict

    def _confirm(self, boundary: Boundary) -> None:
        """Run both sides again, since one chance failure would look like a boundary."""
        conclusion = self.conclusion
        times = max(self.subject.confirmations, self.repeat) if self.confirm is None else self.confirm
        # The side that ran last goes first, or a subject that fails every other time would look steady.
        sides = [each for each in reversed(self._probes) if each in (boundary.last_old, boundary.first_new)]
        for index in sides if times else ():
            self.on_start(self.releases[index], 0)
            probe = self._probes[index]
            if self._run(index, times).kind is None:
                probe.verdict = UNTESTABLE
                conclusion.unconfirmed.append(probe.version)
            self.on_probe(probe)
        if not conclusion.unconfirmed:
            conclusion.last_old = self._probes[boundary.last_old].version
            conclusion.first_new = self._probes[boundary.first_new].version
            conclusion.difference = self._runs[boundary.first_new][0].difference

    def _command(self) -> str:
        """The command that repeats this bisection."""
        first, last = self.releases[0], self.releases[-1]
        flags = ["--package", first.package] if first.package != "torch" else []
        flags += ["--old", str(first.version), "--new", str(last.version), *self.environments.options.arguments()]
        flags += ["--torch", str(self.held.version)] if self.held else []
        flags += ["--repeat", str(self.repeat)] if self.repeat > 1 else []
        flags += ["--confirm", str(self.confirm)] if self.confirm is not None else []
        return f"repros bisect {shlex.join(flags)} {self.subject.arguments(self.environments.device.type)}"

    def _between_the_ends(self) -> Sequence[Release]:
        """With them."""
        tested = [index for index, probe in self._probes.items() if probe.verdict != UNTESTABLE]
        return self.releases[min(tested) : max(tested) + 1]

    def passing_ends(self) -> Sequence[Release]:
        """The releases from one end to the other, if neither has failed."""
        return () if any(end.is_failure for end in self._ends) else self._between_the_ends()

    def _about_the_rest(self) -> Iterator[str]:
        first, *inner, last = self._between_the_ends()
        if not inner:
            return
        remark = f"Only the two ends ran, and not the {count(len(inner), 'release')} between them"
        remark += ", so a change that was undone again would not show."
        arguments = self.subject.matrix_arguments(self.environments.device.type)
        if arguments is not None and first.package == "torch":
            flags = ["--torch", f">={first.version},<={last.version}", *self.environments.options.arguments()]
            remark += f" To try them:{quoted(f'repros matrix {shlex.join(flags)} {arguments}')}"
        yield remark

    def summarized(self) -> Conclusion:
        conclusion, held = self.conclusion, str(self.held) if self.held else None
        rest = () if conclusion.last_old or conclusion.unconfirmed else list(self._about_the_rest())
        conclusion.summary = conclusion.paragraph(self.subject.name, held, self._command(), rest)
        return conclusion

    def run(self) -> Conclusion:
        conclusion = self.conclusion
        try:
            boundary = search(len(self.releases), self._probe)
        except _BothEndsFail:
            conclusion.summary = "The two ends fail in different ways. Say which failure you mean with --match."
            return conclusion
        if len(self._ends) < 2:
            conclusion.summary = "Fewer than two releases could be tested. See why above, or widen the range."
            return conclusion
        if boundary:
            self._confirm(boundary)
        # With no boundary, a change may lie in any release that was not tested.
        between = range(boundary.last_old, boundary.first_new + 1) if boundary else sorted(self._probes)
        untested = [self._probes[index].version for index in between if self._probes[index].verdict == UNTESTABLE]
        conclusion.untested_between = untested
        conclusion.status = "ambiguous" if untested else "found" if boundary else "no-change"
        return self.summarized()
