"""Classify a command's failure by how it ended. A traceback counts only if it ended the program."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from repros.base.exits import ending
from repros.base.processes import Finished
from repros.base.text import one_line, printable, redacted

_EXCEPTION = re.compile(r"^(?:\[\w+\]:)?[ E]*(?:\w+\.)*([A-Z]\w*(?:Error|Exception)|Exception)(?:: *(.*))?$", re.M)
_IN_PYTEST = re.compile(
    r"^E +(?:(?:\w+\.)*([A-Z]\w*(?:Error|Exception)|Exception|Failed)(?:: *(.*))?|(assert .*))$", re.M
)
_TESTS_FAILED = re.compile(r"^(=+ )?(\d+ \w+, )*[1-9]\d* (failed|errors?)(, \d+ \w+)* in [\d.]+s|^FAILED \(", re.M)
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)|^(\S+\.py):(\d+): (?:in \S+|\w+)?$', re.M)
_NOT_THE_USERS = re.compile(r"^<|-packages/|/lib/python\d")
_TRACEBACK = re.compile(r"^(.*)Traceback \(most recent call last\):\n(?:\1 .*\n)*\1(.*)\n?", re.M)


@dataclass(frozen=True)
class ExitRecord:
    """What `exit_recorder` wrote as one Python ended. Without a `name`, no exception ended it."""

    pid: int
    name: str = ""
    message: str = ""
    text: str = ""
    child_code: int | None = None  # set if this exception only reports that a child failed
    child_pid: int | None = None

    @property
    def first_line(self) -> str:
        return _shown(self.message).strip().partition("\n")[0]


@dataclass(frozen=True)
class Failure:
    kind: str  # it holds no shapes or numbers, so it is the same wherever the same thing happens
    detail: str
    output: str  # without the tracebacks that are known to have been handled
    cause: str = ""  # the text of the exception that ended it, and of those chained to it
    last_words: str = ""  # the start of its last line, if no exception ended it
    exception: str = ""  # its class


def first_words(text: str) -> str:
    return " ".join(re.findall(r"[A-Za-z]{2,}", text)[:3])


def _shown(text: str) -> str:
    return redacted(printable(text))


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _last_in(text: str, pattern: re.Pattern[str] = _EXCEPTION) -> ExitRecord | None:
    found = [match.groups("") for match in pattern.finditer(text)]
    if not found:
        return None
    name, *message = found[-1]
    return ExitRecord(0, name or "AssertionError", "".join(message), text="".join(message))


def _root_cause(error: ExitRecord, records: Sequence[ExitRecord], output: str) -> ExitRecord | int:
    """Follow a launcher's exception to its child's exception, or to the child's exit code if it raised none."""
    if error.name == "ProcessRaisedException":
        raised = _last_in(error.message) or error
        return replace(raised, pid=error.pid, text=error.message)
    if error.child_code is None:
        return error
    earlier = records[: records.index(error)]
    children = [each for each in earlier if error.child_pid in (None, each.pid)]
    # A rank often aborts after its exception, as its process group is torn down.
    if error.child_code in (1, -signal.SIGABRT) and children and _was_printed(children[-1], output):
        return _root_cause(children[-1], earlier, output)
    return error.child_code


def _was_printed(record: ExitRecord, output: str) -> bool:
    """If a parent hid its child's failure, as when it checks for an optional package, that failure did not end it."""
    return bool(record.name) and record.name in output and record.first_line in output


def _ended_by(pid: int, code: int, output: str, records: Sequence[ExitRecord]) -> ExitRecord | int:
    closing = _last_line(output)
    if code == 1 and (missing := re.search(": (No module named .*)", closing)):  # from `python -m`
        return ExitRecord(0, "ModuleNotFoundError", missing[1])
    tests_failed = code in (1, 2) and _TESTS_FAILED.search(output[-2000:])  # by pytest's summary, or unittest's
    if tests_failed and (error := _last_in(output, _IN_PYTEST) or _last_in(output)):
        return error
    if own := [each for each in records if each.pid == pid]:
        return _root_cause(own[-1], records, output) if own[-1].name else code
    if code - 128 in signal.valid_signals():  # as a shell passes it on
        return 128 - code
    if code == 1 and records and _was_printed(records[-1], output):  # a shell ends as its last Python did
        return _root_cause(records[-1], records, output)
    if code == 1 and not records:  # a Python without the exit recorder
        return _last_in(closing) or code
    return code


def _without_handled(output: str, records: Sequence[ExitRecord]) -> str:
    fatal = _shown("\n".join(each.text for each in records))
    return _TRACEBACK.sub(lambda found: found[0] if found[2].strip() in fatal else "", output)


def _without_exception(code: int, is_childs: bool, output: str, records: Sequence[ExitRecord]) -> Failure:
    # With code 1 a traceback may have ended a fork, which writes no record, or a `main` that returned 1.
    kept = output if code == 1 else _without_handled(output, records)
    if is_childs:  # the last line is the launcher's, and says nothing of the child
        return Failure(ending(code), f"a child process {ending(code)}", kept)
    closing = one_line(_last_line(kept), 200)
    kind, detail = ending(code), f"{ending(code)} after: {closing}" if closing else ending(code)
    if code == 1 and (logged := _last_in(closing)):  # no proof of the cause, but it tells two failures apart
        kind += f" after {logged.name} {first_words(logged.message)}"
    return Failure(kind, detail, kept, closing, first_words(closing))


def _own_line(traceback: str) -> str:
    """The innermost one of the user's, which is the same on every release."""
    frames = [[part for part in each if part] for each in _FRAME.findall(traceback)]
    own = [f"{os.path.basename(file)}:{line}" for file, line in frames if not _NOT_THE_USERS.search(file)]
    return f" at {own[-1]}" if own else ""


def failure_of(finished: Finished, records: Sequence[ExitRecord]) -> Failure:
    output = _shown(finished.output)
    if finished.code is None:
        return Failure("time-out", "timed out", _without_handled(output, records))
    cause = _ended_by(finished.pid, finished.code, output, records)
    if isinstance(cause, int):
        return _without_exception(cause, cause != finished.code, output, records)
    message = cause.first_line
    chain = [found[0] for found in _EXCEPTION.finditer(cause.text)]
    # One assertion's words are often another's, and a bare one has none.
    is_vague = cause.name == "AssertionError" or not message
    line = (_own_line(cause.text) or _own_line(output)) if is_vague else ""
    return Failure(
        f"{cause.name} {first_words(message)}".strip() + line,
        one_line(f"{cause.name}: {message}" if message else cause.name + line, 400),
        _without_handled(output, records) if cause.pid else output,
        cause="\n".join([*chain, f"{cause.name}: {cause.message}"]),
        exception=cause.name,
    )
