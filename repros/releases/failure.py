"""Tell a command's failure by how it ended. A traceback counts only if it ended the program."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from repros.exits import ending
from repros.releases.index_settings import redacted
from repros.releases.processes import Finished
from repros.text import one_line, printable

_EXCEPTION = re.compile(r"^(?:\[\w+\]:)?[ E]*(?:\w+\.)*([A-Z]\w*(?:Error|Exception)|Exception)(?:: *(.*))?$", re.M)
_IN_PYTEST = re.compile(
    r"^E +(?:(?:\w+\.)*([A-Z]\w*(?:Error|Exception)|Exception|Failed)(?:: *(.*))?|(assert .*))$", re.M
)
_TESTS_FAILED = re.compile(
    r"\b\d+ (failed|errors?)\b.* in [\d.]+s|^FAILED \(", re.M
)  # pytest's summary, and unittest's
_TRACEBACK = re.compile(r"^(.*)Traceback \(most recent call last\):\n(?:\1 .*\n)*\1(.*)\n?", re.M)
_OF_THE_ENVIRONMENT = ("ImportError", "ModuleNotFoundError", "SyntaxError")


@dataclass(frozen=True)
class Record:
    """What `witness` wrote as one Python ended. Without a `name`, no exception ended it."""

    pid: int
    name: str = ""
    message: str = ""
    text: str = ""
    child: int | None = None  # the exit code of the child whose end this exception only passes on


@dataclass(frozen=True)
class Failure:
    kind: str  # it holds no shapes or numbers, so it is the same wherever the same thing happens
    detail: str
    output: str  # less the tracebacks that are known to have been handled
    cause: str = ""  # the whole text of what ended it
    last_words: str = ""  # with no exception, all there is to tell failures apart, and too weak to decide
    may_be_the_environment: bool = False

    @property
    def is_cut_short(self) -> bool:
        return self.kind == "time-out" or self.kind.startswith("was killed")


def first_words(text: str) -> str:
    return " ".join(re.findall(r"[A-Za-z]{2,}", text)[:3])


def _last_in(text: str, pattern: re.Pattern[str] = _EXCEPTION) -> Record | None:
    found = [match.groups("") for match in pattern.finditer(text)]
    if not found:
        return None
    name, *message = found[-1]
    return Record(0, name or "AssertionError", "".join(message), text="".join(message))


def _root_cause(error: Record, records: Sequence[Record]) -> Record | int:
    """Through a launcher's exception to that of the child, or to its exit code if it raised none."""
    if error.name == "ProcessRaisedException":
        return _last_in(error.message) or error
    if error.child is None:
        return error
    # A rank often aborts after its exception, as its process group is torn down.
    raised = [each for each in records if each.name and each is not error]
    if not raised or error.child not in (1, -signal.SIGABRT):
        return error.child
    launchers = [each for each in raised if each.child is not None]
    return _root_cause((launchers or raised)[0], [each for each in raised if each.child is None])


def _ended_by(finished: Finished, code: int, output: str, records: Sequence[Record]) -> Record | int:
    closing = output.strip().rpartition("\n")[2]
    if code == 1 and (missing := re.search(": (No module named .*)", closing)):  # from `python -m`
        return Record(0, "ModuleNotFoundError", missing[1])
    if (
        code > 0
        and _TESTS_FAILED.search(output[-2000:])
        and (error := _last_in(output, _IN_PYTEST) or _last_in(output))
    ):
        return error
    own = [each for each in records if each.pid == finished.pid]
    if not own and code == 1:  # a shell script, which ends as its last Python did
        own = [each for each in records if each.name]
        if not records and (error := _last_in(closing)):  # a Python that we could not witness
            return error
    return _root_cause(own[-1], records) if own and own[-1].name else code


def _less_handled(output: str, records: Sequence[Record]) -> str:
    fatal = redacted(printable("\n".join(each.text for each in records)))
    return _TRACEBACK.sub(lambda found: found[0] if found[2].strip() in fatal else "", output)


def failure_of(finished: Finished, records: Sequence[Record]) -> Failure:
    output = redacted(printable(finished.output))
    if finished.code is None:
        return Failure("time-out", "timed out", _less_handled(output, records))
    cause = _ended_by(finished, finished.code, output, records)
    if isinstance(cause, int):
        # With code 1, a traceback may have ended a fork or a thread, whose end no witness records.
        kept = output if cause == 1 else _less_handled(output, records)
        last_line = one_line(_less_handled(output, records).strip().rpartition("\n")[2], 200)
        if cause != finished.code:  # the last words are the launcher's
            return Failure(ending(cause), f"a child process {ending(cause)}", kept)
        detail = f"{ending(cause)} after: {last_line}" if last_line else ending(cause)
        return Failure(ending(cause), detail, kept, last_line, first_words(kept.strip().rpartition("\n")[2]))
    message = redacted(cause.message).strip().partition("\n")[0]
    detail = one_line(f"{cause.name}: {message}" if message else cause.name, 400)
    return Failure(
        f"{cause.name} {first_words(message)}".strip(),
        detail,
        _less_handled(output, records) if any(each.name for each in records) and cause.pid else output,
        cause=f"{cause.name}: {cause.message}",
        may_be_the_environment=cause.name in _OF_THE_ENVIRONMENT,
    )
