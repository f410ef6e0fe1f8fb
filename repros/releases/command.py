"""Run a user's command in an environment, and tell how it ended."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repros import files
from repros.errors import WrongCall
from repros.exits import ending
from repros.releases import processes
from repros.releases.environments import Environment
from repros.text import one_line, printable

DEFAULT_TIMEOUT = 1800.0
OUTPUT_LIMIT = 16 * files.MIB  # from the end; the log keeps everything
UNTESTABLE_EXIT = 125
_EXCEPTION = re.compile(
    r"^(?:\[\w+\]:)?[ E]*(?:\w+\.)*([A-Z]\w*(?:Error|Exception)|Exception)(?:: *(.*))?$|^E +(assert .*)$", re.MULTILINE
)
_WRAPPERS = ("ChildFailedError", "ProcessRaisedException", "CalledProcessError")  # they report another's error


@dataclass(frozen=True)
class Reading:
    """What a subject did. Readings with the same `state` count as the same behaviour."""

    state: str | None  # None: untestable
    detail: str
    warning: str = ""
    last_words: str = ""  # with no exception, all there is to tell failures apart, and too weak to decide

    @property
    def failed(self) -> bool:
        return self.state is not None and self.state.startswith("fails")


def _runs_another_python(program: Path) -> bool:
    with program.open("rb") as file:
        first = file.readline(300)
    # pyenv's shims are shell scripts; `#!/usr/bin/env python` does find the environment's.
    names_python = first.startswith(b"#!") and b"python" in first and b"/env " not in first
    return names_python or program.parent.name == "shims" or bool(re.fullmatch(r"python[\d.]*", program.name))


def _first_words(text: str) -> str:
    return " ".join(re.findall(r"[A-Za-z]{2,}", text)[:3])


def _failure(output: str, code: int | None) -> Reading:
    """A failure's kind is its exception class and first words, which hold no shapes or numbers."""
    if code is None:
        return Reading("fails: time-out", "timed out")
    errors = [found for found in _EXCEPTION.finditer(output) if found[1] not in _WRAPPERS]
    last_line = one_line(output.strip().rpartition("\n")[2], 200)
    if errors:
        name, message = errors[-1][1] or "AssertionError", errors[-1][2] or errors[-1][3] or ""
    elif missing := re.search("No module named .*", last_line):  # from `python -m`
        name, message = "ModuleNotFoundError", missing[0]
    else:
        detail = f"{ending(code)} after: {last_line}" if last_line else ending(code)
        return Reading(f"fails: {ending(code)}", detail, last_words=_first_words(last_line))
    detail = one_line(f"{name}: {message}" if message else name, 400)
    unsound = name in ("ImportError", "ModuleNotFoundError", "SyntaxError")
    warning = f"{detail} may be about the environment and not your subject: see --with and --match" if unsound else ""
    return Reading(f"fails: {name} {_first_words(message)}".strip(), detail, warning)


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    match: re.Pattern[str] | None = None
    timeout: float = DEFAULT_TIMEOUT

    def check(self) -> None:
        """Catch a mistyped script before gigabytes are installed for it."""
        program, *rest = self.arguments
        script = rest[0] if rest and re.fullmatch(r"python[\d.]*", program) and rest[0].endswith(".py") else None
        if (missing := program if "/" in program else script) and not Path(missing).is_file():
            raise WrongCall(f"{missing} does not exist. Check the path.")

    def _program(self, environment: Environment) -> str:
        name = self.arguments[0]
        found = shutil.which(name, path=environment.variables["PATH"])
        if found is None or (not Path(found).is_relative_to(environment.path) and _runs_another_python(Path(found))):
            raise WrongCall(
                f"The environment has no {name}{f', and {found} would use another Python' if found else ''}. "
                "Start the command with `python`, or install the program with --with."
            )
        return found

    def _execute(self, environment: Environment, log: Path) -> int | None:
        arguments = [self._program(environment), *self.arguments[1:]]
        variables = environment.variables | {"PYTHONUNBUFFERED": "1"}
        with log.open("wb") as output:
            try:
                return processes.run(arguments, variables, self.timeout, stdout=output, stderr=output)
            except OSError as error:
                raise WrongCall(f"Cannot run {self.arguments[0]}: {error.strerror}. Check its first line.") from None

    def read(self, environment: Environment, log: Path) -> Reading:
        code = self._execute(environment, log)
        if code == 0:
            return Reading("passes", "passed")
        if code == UNTESTABLE_EXIT:
            return Reading(None, f"exited with {UNTESTABLE_EXIT}")
        output = printable(files.tail(log, OUTPUT_LIMIT))
        failure = _failure(output, code)
        if self.match is None:
            return failure
        if found := self.match.search(output):
            start = output.rfind("\n", 0, found.start()) + 1
            return Reading("fails", one_line(output[start:].partition("\n")[0], 400) or failure.detail)
        return Reading(None, f"failed without matching --match ({failure.detail})")
