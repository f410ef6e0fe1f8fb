"""How a case tells its own failure from any other."""

from __future__ import annotations

import abc
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from repros.messages import IN_PLACE

# Written for text with its white space removed, so that it also reads a wrapped log.
_VERSION_ERROR = re.compile(
    r"\[(?P<type>[\w.]{1,60})\[(?P<shape>[\d,]{0,200})\]\]"
    r"(?:,whichisoutput\d+of(?P<node>[\w:<>]{1,100}),)?"
    r"isatversion(?P<found>\d{1,18});expectedversion(?P<saved>\d{1,18})"
)
_DTYPES = {"BFloat16": "bfloat16", "Half": "float16", "Float": "float32", "Double": "float64"}


@dataclass(frozen=True)
class Prediction:
    """The step that a silent failure takes. In all that this leaves out, it is the reference's."""

    train: Callable[..., None] | None = None  # in place of the reference
    without_gradient: Sequence[str] = ()
    notes: Mapping[str, object] = field(default_factory=dict)
    warning: str | None = None


class Signature(abc.ABC):
    """A loud failure recognises its exception, and a silent one predicts its step."""

    def is_raised(self, types: Sequence[str], message: str, dtype: str) -> bool:
        """`types` names the exception's class and its bases, and `dtype` is the setup's."""
        return False

    @property
    def prediction(self) -> Prediction | None:
        """None for a loud failure, whose exported script needs no reference."""
        return None

    @abc.abstractmethod
    def __str__(self) -> str:
        """What is expected, for `show`, a surprise and an exported script's header."""


def _settle(signature: Signature, **fields: object) -> None:
    """Replace what was passed with its one spelling, which a frozen dataclass otherwise refuses."""
    vars(signature).update(fields)


def _last_part(dotted: object) -> str:
    return str(dotted).rpartition(".")[2]


@dataclass(frozen=True)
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
        _settle(self, type=_last_part(name))

    def is_raised(self, types: Sequence[str], message: str, dtype: str) -> bool:
        return self.type in types and self.text in message

    def __str__(self) -> str:
        return f"{self.type}: {self.text}"


@dataclass(frozen=True)
class Overwritten(Signature):
    """Autograd's version check, failing on this very tensor.

    Version numbers depend on the backend and the device, so give them only where the report does.
    """

    shape: tuple[int, ...]
    version: int | None = None
    expected: int | None = None
    node: str | None = None  # what the message says made the tensor. Releases differ on its "Backward0"
    dtype: str | None = None  # None means the setup's

    def __post_init__(self) -> None:
        node = self.node and re.sub(r"Backward\d*$", "", self.node)
        _settle(self, shape=tuple(self.shape), node=node)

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
            and _last_part(seen.dtype) == _last_part(self.dtype or dtype)  # less "torch." or "torch.cuda."
            and self.node in (None, seen.node)
            and self.version in (None, seen.version)
            and self.expected in (None, seen.expected)
        )

    def __str__(self) -> str:
        found = "was modified by an inplace operation" if self.version is None else f"is at version {self.version}"
        expected = "" if self.expected is None else f"; expected {self.expected}"
        return f"RuntimeError: {list(self.shape)} {found}{expected}"


@dataclass(frozen=True)
class WrongValues(Signature):
    """No error, and results that differ from the reference exactly as `predicted` computes them."""

    predicted: Callable[..., None]

    @property
    def prediction(self) -> Prediction:
        return Prediction(train=self.predicted)

    def __str__(self) -> str:
        return "no error, and the predicted wrong values"


@dataclass(frozen=True)
class NoGradient(Signature):
    """No error, and exactly these parameters are left without a gradient."""

    parameters: tuple[str, ...]
    warning: str | None = None  # part of a warning that must come with it

    def __post_init__(self) -> None:
        if isinstance(self.parameters, str):  # ("weight"), with its comma forgotten
            _settle(self, parameters=(self.parameters,))

    @property
    def prediction(self) -> Prediction:
        return Prediction(without_gradient=self.parameters, warning=self.warning)

    def __str__(self) -> str:
        return f"no error, and no gradient for {', '.join(self.parameters)}"


@dataclass(frozen=True)
class Notes(Signature):
    """No error, the right step, and these values passed to `Run.note` on every rank."""

    values: Mapping[str, object]

    @property
    def prediction(self) -> Prediction:
        return Prediction(notes=self.values)

    def __str__(self) -> str:
        return "no error; " + ", ".join(f"{name}={value!r}" for name, value in self.values.items())
