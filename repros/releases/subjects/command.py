"""A user's command, as the subject of a matrix or a bisection."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repros.base import files, processes
from repros.base.errors import NoAnswer, WrongCall
from repros.base.messages import machine_trouble
from repros.base.secrets import Secrets
from repros.base.text import last_part, one_line, redacted
from repros.base.versions import OLDEST_TORCH
from repros.compare.recording import DEFAULT_STEPS
from repros.harness.setups import PLAIN
from repros.releases.environments.environment import Environment
from repros.releases.inside import exit_recorder
from repros.releases.subjects import Behaviour, Subject
from repros.releases.subjects.failure import ExitRecord, Failure, failure_of
from repros.suite.results import Batch, Result

DEFAULT_TIMEOUT = 1800.0
UNTESTABLE_EXIT = 125
_ENVIRONMENT_ERRORS = ("ImportError", "ModuleNotFoundError", "SyntaxError")


def _runs_another_python(program: Path) -> bool:
    with program.open("rb") as file:
        first = file.readline(300)
    # pyenv's shims are shell scripts; `#!/usr/bin/env python` does find the environment's.
    names_python = first.startswith(b"#!") and b"python" in first and b"/env " not in first
    return names_python or program.parent.name == "shims" or bool(re.fullmatch(r"python[\d.]*", program.name))


def _records_in(path: Path, secrets: Secrets) -> Iterator[ExitRecord]:
    for line in files.tail(path, processes.OUTPUT_LIMIT).splitlines():
        with contextlib.suppress(ValueError):  # cut short by a kill
            record = ExitRecord(**json.loads(line))
            yield replace(record, message=secrets.masked(record.message), text=secrets.masked(record.text))


@dataclass(frozen=True)
class Command(Subject):
    words: Sequence[str]
    match: re.Pattern[str] | None = None
    timeout: float = DEFAULT_TIMEOUT
    steps: int = DEFAULT_STEPS  # whose numbers are compared

    @property
    def name(self) -> str:
        return self._typed

    @property
    def _typed(self) -> str:
        return shlex.join(Secrets(self.words).words)

    @property
    def identity(self) -> object:
        return Path.cwd(), self.words, self.arguments("")

    @property
    def paths(self) -> set[Path]:
        named = [part for word in self.words for part in (word, word.partition("=")[2], word.partition("::")[0])]
        return {Path.cwd(), *(Path(part) for part in named if os.path.exists(part))}

    def oldest(self, package: str) -> str | None:
        return OLDEST_TORCH if package == "torch" else None

    def arguments(self, device: str) -> str:
        match = ["--match", self.match.pattern] if self.match else []
        timeout = ["--timeout", f"{self.timeout:g}"] if self.timeout != DEFAULT_TIMEOUT else []
        steps = ["--steps", str(self.steps)] if self.steps != DEFAULT_STEPS else []
        return f"{shlex.join([*timeout, *steps, '--device', device, *match])} -- {self._typed}"

    def check(self) -> None:
        """Catch a mistyped script before gigabytes are installed for it."""
        program, *rest = self.words
        script = rest[0] if rest and re.fullmatch(r"python[\d.]*", program) and rest[0].endswith(".py") else None
        if (missing := program if "/" in program else script) and not Path(missing).is_file():
            raise WrongCall(f"{missing} does not exist. Check the path.")

    def program_in(self, environment: Environment) -> str:
        name = self.words[0]
        found = shutil.which(name, path=environment.variables["PATH"])
        if found is None or (not Path(found).is_relative_to(environment.path) and _runs_another_python(Path(found))):
            raise WrongCall(
                f"The environment has no {name}{f', and {found} would use another Python' if found else ''}. "
                "Start the command with `python`, or install the program with --with."
            )
        return found

    def _execute(self, environment: Environment, log: Path, more: Mapping[str, str]) -> Failure | None:
        """None if it passed. A log that cannot be written raises `OSError`, and does not make the command fail."""
        arguments = [self.program_in(environment), *self.words[1:]]
        with log.open("wb") as file, tempfile.NamedTemporaryFile(dir=log.parent, prefix=".endings-") as records:

            def write(chunk: bytes) -> None:
                file.write(chunk)
                file.flush()

            copy = (secrets := Secrets(self.words)).masking(write)
            variables = {**environment.variables, **more, "PYTHONUNBUFFERED": "1", exit_recorder.RECORDS: records.name}
            try:
                finished = processes.run(arguments, variables, self.timeout, copy=copy)
            except OSError as error:
                if error.filename != arguments[0]:
                    raise
                raise WrongCall(f"Cannot run {self.words[0]}: {error.strerror}. Check its first line.") from None
            copy(b"")
            if finished.code == UNTESTABLE_EXIT:
                raise NoAnswer(f"exited with {UNTESTABLE_EXIT}")
            if finished.code == 0:
                return None
            failure = failure_of(
                replace(finished, output=secrets.masked(finished.output)),
                list(_records_in(Path(records.name), secrets)),
            )
        if (trouble := machine_trouble(failure.cause)) and not (self.match and self.match.search(failure.cause)):
            raise NoAnswer(f"{trouble}. If that is the failure you mean, name it with --match ({failure.detail})")
        return failure

    def run_once(self, environment: Environment, log: Path) -> Behaviour:
        failure = self._execute(environment, log, {})
        if failure is None:
            return Behaviour("passes", "passed")
        failed = Behaviour("fails", failure.detail, is_failure=True, timed_out=failure.kind == "time-out")
        if self.match is None:
            hint = f"{failure.detail} may be about the environment and not your subject: see --with and --match"
            warning = hint if failure.exception in _ENVIRONMENT_ERRORS else ""
            return replace(failed, kind=f"fails: {failure.kind}", warning=warning, last_words=failure.last_words)
        found = self.match.search(failure.output)
        if found is None:
            return Behaviour(None, f"failed without matching --match ({failure.detail})")
        line = one_line(failure.output[failure.output.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0], 400)
        return replace(failed, detail=f"timed out after: {line}" if failed.timed_out else line or failure.detail)

    def results(self, environment: Environment, batch: Batch, log: Path, rerun: str) -> Iterator[Result]:
        start = time.perf_counter()
        try:
            seen = self.run_once(environment, log)
        except NoAnswer as error:
            seen = Behaviour(None, str(error))
        if seen.kind is None:
            raise NoAnswer(f"the command gave no answer: {seen.detail}. Its output is in {log}")
        if seen.timed_out:  # a slow machine looks the same as a hang
            outcome, detail = "error", f"{seen.detail}. If it is only slow, raise --timeout from {self.timeout:g}"
        elif seen.is_failure and seen.warning:
            outcome, detail = "error", seen.warning
        else:
            outcome, detail = "reproduced" if seen.is_failure or seen.findings else "clean", seen.detail
            batch.warnings += [seen.warning] if seen.warning else []
        yield Result(
            self.name,
            "reported",
            "failure",
            PLAIN,
            outcome,
            "clean",
            detail,
            seconds=round(time.perf_counter() - start, 3),
            traceback=last_part(redacted(files.tail(log, files.MIB)), 2000),
            rerun=f"{rerun} {self.arguments(environment.device)}",
            findings=seen.findings,
        )
