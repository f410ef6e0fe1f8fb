"""Run the same subject on many torch releases."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import repros
from repros.base.errors import NoAnswer
from repros.base.secrets import Secrets
from repros.releases.environments import Environments
from repros.releases.environments.cache import digest, os_errors_as_no_answer
from repros.releases.environments.indexes.release import Release
from repros.releases.matrix.inputs import snapshot
from repros.releases.matrix.numbers import Numbers
from repros.releases.matrix.progress import Progress
from repros.releases.subjects import Subject
from repros.releases.subjects.command import Command
from repros.suite.results import Batch

UNFINISHED = "the run stopped before it finished this release. Run the same command again to resume."


def label(environments: Environments, release: Release) -> str:
    return " ".join([str(release.version), *Secrets(environments.options.named).words])


def rerun_prefix(environments: Environments, release: Release) -> str:
    return shlex.join(["repros", "matrix", "--torch", str(release.version), *environments.options.arguments()])


@dataclass(frozen=True)
class Matrix:
    environments: Environments
    subject: Subject
    on_progress: Callable[[Batch], None] = lambda _: None
    resume: bool = True
    output: Path | None = None  # where the caller saves the results, which is no input of the subject

    def _fill(
        self,
        release: Release,
        following: Release | None,
        batch: Batch,
        stack: contextlib.ExitStack,
        numbers: Numbers | None,
    ) -> Progress:
        """Complete `batch`, carrying on from any saved progress."""
        environments, subject = self.environments, self.subject
        recipe = environments.recipe(release, subject.needs)
        key = digest(repros.__version__, environments.key(recipe), environments.device, subject.identity)
        progress = Progress(environments.cache.folder("progress") / key, stack)
        if saved := progress.begin(snapshot(subject.paths, self.output), self.resume, environments.on_status):
            vars(batch).update(vars(saved))
            environments.on_status(f"resuming {release} from an interrupted run; --fresh starts again")
        if len(batch.results) < subject.result_count:
            log = environments.cache.folder("logs") / f"matrix-{digest(key, time.time_ns())}-{release.version}.log"
            with environments.open(release, subject.needs, then=following) as environment:
                batch.packages, batch.python = environment.builds, environment.python
                batch.warnings = list(environment.warnings)
                for result in subject.results(environment, batch, log, rerun_prefix(environments, release)):
                    if numbers:
                        result = numbers.marked(result, release, environment, batch)
                    batch.results.append(result if result.surprise else replace(result, traceback=""))
                    progress.save(batch)
                    self.on_progress(batch)
        if numbers and all(each.outcome == "clean" for each in batch.results):
            numbers.passed(release)
        return progress

    def blank(self, release: Release) -> Batch:
        name, device = label(self.environments, release), self.environments.device.type
        return Batch({"torch": str(release.version)}, "", device, untested=UNFINISHED, label=name)

    def run(self, releases: Sequence[Release], batches: Sequence[Batch]) -> None:
        """Fill in `batches`, one `blank` per release, so that the caller has them even if this is interrupted."""
        saved = []
        with contextlib.ExitStack() as stack:
            numbers = None
            if type(self.subject) is Command:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="repros-compare-"))
                numbers = Numbers(self.environments, self.subject, Path(folder))
            for release, following, batch in zip(releases, [*releases[1:], None], batches, strict=True):
                try:
                    with os_errors_as_no_answer():
                        saved.append(self._fill(release, following, batch, stack, numbers))
                    batch.conclude()
                except NoAnswer as error:
                    batch.untested = str(error)
                self.on_progress(batch)
            for progress in saved:  # only an interrupted run is resumed
                progress.discard()
