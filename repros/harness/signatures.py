"""Signatures, by which a case recognises its own failure. They name parameters, or give a pattern: "encoder.*"."""

from __future__ import annotations

import abc
import inspect
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from repros.base.exits import ending
from repros.base.messages import IN_PLACE
from repros.harness.setups import Setup

# Written for text with its white space removed, so that it also reads a wrapped log.
_VERSION_ERROR = re.compile(
    r"\[(?P<type>[\w.]{1,60})\[(?P<shape>[\d,]{0,200})\]\]"
    r"(?:,whichisoutput\d+of(?P<node>[\w:<>]{1,100}),)?"
    r"isatversion(?P<found>\d{1,18});expectedversion(?P<saved>\d{1,18})"
)
_DTYPES = {"BFloat16": "bfloat16", "Half": "float16", "Float": "float32", "Double": "float64"}


@dataclass(frozen=True)
class Prediction:
    """The steps that a silent failure takes. In everything else they equal the reference's."""

    train: Callable[..., None] | None = None  # in place of the reference
    without_gradient: Sequence[str] = ()
    notes: Mapping[str, object] = field(default_factory=dict)
    warning: str | None = None
    non_finite: Sequence[str] = ()  # their gradients hold NaN or inf
    wrong: Sequence[str] = ()  # their gradients are finite, and off by `at_least`
    skipped: Sequence[str] = ()  # the optimizer leaves them as they are
    unsynced: Sequence[str] = ()  # each rank keeps its own gradients of them
    at_least: float = 0.0
    gradient_share: float = 1.0
    rate_share: float = 1.0
    first_step: int | None = None  # the steps before it are correct
    is_final: bool = False  # what follows the first wrong step cannot be predicted

    @property
    def patterns(self) -> list[str]:
        return [*self.without_gradient, *self.non_finite, *self.wrong, *self.skipped, *self.unsynced]


class Signature(abc.ABC):
    """A loud failure recognises its exception, its hang or its crash, and a silent one predicts its steps."""

    ends_process: ClassVar[bool] = False
    prediction: Prediction | None = None  # None for a loud failure, whose exported script needs no reference

    def check(self, setup: Setup) -> None:  # noqa: B027
        """Raise ValueError if it could never match in `setup`."""

    def is_raised(self, types: Sequence[str], message: str, dtype: str) -> bool:
        """`types` names the exception's class and its bases, and `dtype` is the setup's."""
        return False

    @abc.abstractmethod
    def __str__(self) -> str:
        """What is expected, for `show`, a surprise and an exported script's header."""


def _last_part(dotted: object) -> str:
    return str(dotted).rpartition(".")[2]


@dataclass
class Raises(Signature):
    """An exception of this class, given as itself or by its name, whose message contains `text`."""

    type: Any
    text: str

    def __post_init__(self) -> None:
        given = self.type
        name = given if isinstance(given, str) else getattr(given, "__name__", None)
        if not name or inspect.isroutine(given) or (inspect.isclass(given) and not issubclass(given, BaseException)):
            raise ValueError(f"Raises takes one exception class or its name, not {given!r}")
        if not isinstance(self.text, str):
            raise ValueError(f"Raises takes a part of the message as plain text, not {self.text!r}")
        self.type = _last_part(name)

    def is_raised(self, types: Sequence[str], message: str, dtype: str) -> bool:
        return self.type in types and self.text in message

    def __str__(self) -> str:
        return f"{self.type}: {self.text}"


@dataclass
class Overwritten(Signature):
    """Autograd's version check, failing on this tensor.

    Version numbers depend on the backend and the device, so give them only where the report does.
    """

    shape: tuple[int, ...]
    version: int | None = None
    expected: int | None = None
    node: str | None = None  # what the message says made the tensor. Releases differ on its "Backward0"
    dtype: str | None = None  # None means the setup's

    def __post_init__(self) -> None:
        self.shape, self.node = tuple(self.shape), self.node and re.sub(r"Backward\d*$", "", self.node)

    @classmethod
    def parse(cls, message: str) -> Overwritten | None:
        found = _VERSION_ERROR.search("".join(message.split()))
        if found is None:
            return None
        return cls(
            shape=tuple(int(size) for size in found["shape"].split(",") if size),
            version=int(found["found"]),
            expected=int(found["saved"]),
            node=found["node"],
            dtype=next((dtype for name, dtype in _DTYPES.items() if name in found["type"]), found["type"]),
        )

    def is_raised(self, types: Sequence[str], message: str, dtype: str) -> bool:
        seen = self.parse(message) if "RuntimeError" in types and IN_PLACE in message else None
        return (
            seen is not None
            and seen.shape == self.shape
            and _last_part(seen.dtype) == _last_part(self.dtype or dtype)  # without "torch." or "torch.cuda."
            and self.node in (None, seen.node)
            and self.version in (None, seen.version)
            and self.expected in (None, seen.expected)
        )

    def __str__(self) -> str:
        found = "was modified by an inplace operation" if self.version is None else f"is at version {self.version}"
        expected = "" if self.expected is None else f"; expected {self.expected}"
        return f"RuntimeError: {list(self.shape)} {found}{expected}"


@dataclass(init=False)
class _Silent(Signature):
    """A failure that raises nothing. `prediction` holds the fields of a `Prediction`."""

    description: str
    prediction: Prediction

    def __init__(self, description: str, **prediction: Any) -> None:
        self.description, self.prediction = description, Prediction(**prediction)

    def __str__(self) -> str:
        return f"no error, and {self.description}"


def _patterns(parameters: Sequence[str]) -> tuple[str, ...]:
    return (parameters,) if isinstance(parameters, str) else tuple(parameters)


def _in_words(parameters: Sequence[str]) -> str:
    if not parameters:
        raise ValueError('a signature takes the names of parameters, or "*" for all')
    return "every parameter" if _patterns(parameters) == ("*",) else ", ".join(_patterns(parameters))


class WrongValues(_Silent):
    """No error, and results that differ from the reference exactly as `predicted` computes them."""

    def __init__(self, predicted: Callable[..., None]) -> None:
        super().__init__("the predicted wrong values", train=predicted)


class NoGradient(_Silent):
    """No error, and exactly these parameters are left without a gradient. `warning` is part of one that must come."""

    def __init__(self, parameters: Sequence[str], warning: str | None = None) -> None:
        names = _patterns(parameters)
        super().__init__(f"no gradient for {', '.join(names)}", without_gradient=names, warning=warning)


class Notes(_Silent):
    """No error, the right step, and these values passed to `Run.note` on every rank."""

    def __init__(self, values: Mapping[str, object]) -> None:
        super().__init__(", ".join(f"{name}={value!r}" for name, value in values.items()), notes=values)


class NonFinite(_Silent):
    """No error, and NaN or inf in exactly these gradients. Under GradScaler that step is skipped."""

    def __init__(self, parameters: Sequence[str] = "*") -> None:
        description = f"a non-finite gradient for {_in_words(parameters)}"
        super().__init__(description, non_finite=_patterns(parameters), is_final=True)


class WrongGradient(_Silent):
    """No error, and exactly these gradients off by `at_least`. Only for a race, whose values nobody can predict."""

    def __init__(self, parameters: Sequence[str] = "*", at_least: float = 0.05) -> None:
        description = f"the gradient of {_in_words(parameters)} at least {at_least:.0%} off"
        super().__init__(description, wrong=_patterns(parameters), at_least=at_least, is_final=True)


class ReplicasPart(_Silent):
    """No error, and each rank trains exactly these parameters on its own data alone."""

    def __init__(self, parameters: Sequence[str] = "*") -> None:
        super().__init__(f"the replicas part on {_in_words(parameters)}", unsynced=_patterns(parameters))

    def check(self, setup: Setup) -> None:
        if setup.ranks < 2 or setup.fsdp:
            raise ValueError(f"ReplicasPart needs DDP on two ranks or more, which {setup.id} lacks")


class SkippedStep(_Silent):
    """No error, and exactly these parameters never move. GradScaler does that over `non_finite` gradients."""

    def __init__(self, parameters: Sequence[str] = "*", non_finite: Sequence[str] = ()) -> None:
        description = f"the step skips {_in_words(parameters)}" + (" over NaN or inf" if non_finite else "")
        super().__init__(description, skipped=_patterns(parameters), non_finite=_patterns(non_finite))


class SmallStep(_Silent):
    """No error, and the optimizer gets only this `share` of the right "gradient", or of the right "rate"."""

    def __init__(self, share: float, of: str = "gradient") -> None:
        if not 0 < share < 1 or of not in ("gradient", "rate"):
            raise ValueError('SmallStep takes a share between 0 and 1, of="gradient" or of="rate"')
        super().__init__(f"a step on 1/{1 / share:.4g} of the right {of}", **{f"{of}_share": share})


@dataclass
class Hangs(Signature):
    """Each rank sleeps forever in a line of the case file that holds its text. None means that it has finished."""

    waits: Mapping[int, str | None]
    ends_process = True

    def __post_init__(self) -> None:
        if not isinstance(self.waits, Mapping) or not any(self.waits.values()) or "" in self.waits.values():
            raise ValueError('Hangs takes a part of the line where each rank waits: {0: "backward(", 1: "barrier("}')

    def check(self, setup: Setup) -> None:
        if set(self.waits) != set(range(max(1, setup.ranks))):
            raise ValueError(f"Hangs needs a line, or None, for each rank of {setup.id} and for no other")

    def is_hang(self, waits: Mapping[int, str | None]) -> bool:
        """`waits` has each rank's line of the case file, or None if it has finished."""
        return all(text in (waits[rank] or "") if text else waits[rank] is None for rank, text in self.waits.items())

    def __str__(self) -> str:
        places = {rank: f"waits in `{text}`" if text else "has finished" for rank, text in self.waits.items()}
        return "a hang: " + ", ".join(f"rank {rank} {place}" for rank, place in sorted(places.items()))


@dataclass
class Crashes(Signature):
    """A rank dies of this signal, given by name, or exits with this code.

    It does so in a line of the case file that holds `at`, or after printing `text`. Only a signal such as SIGSEGV or
    SIGABRT leaves a line.
    """

    how: str | int
    at: str = ""
    text: str = ""
    ends_process = True

    def __post_init__(self) -> None:
        if isinstance(self.how, signal.Signals):
            self.how = self.how.name
        if not isinstance(self.how, int) and self.how not in signal.Signals.__members__:
            raise ValueError(f'Crashes takes a signal such as "SIGSEGV", or an exit code, not {self.how!r}')
        if not self.at and not self.text:
            raise ValueError("Crashes needs at= or text=, or any other death of that kind would pass for it")

    @property
    def _code(self) -> int:
        return self.how if isinstance(self.how, int) else -signal.Signals[self.how]

    def is_crash(self, code: int, line: str, output: str) -> bool:
        """`code` is as `subprocess` gives it, and `line` is of the case file."""
        return code == self._code and self.at in line and self.text in output

    def __str__(self) -> str:
        parts = [f"a crash: a rank {ending(self._code)}", self.at and f"in `{self.at}`", self.text and f"({self.text})"]
        return " ".join(filter(None, parts))
