"""How a case tells its own failure from any other."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Written for text with its white space removed, so that it also reads a wrapped log.
_VERSION_ERROR = re.compile(
    r"\[(?P<type>[\w.]{1,60})\[(?P<shape>[\d,]{0,200})\]\]"
    r"(?:,whichisoutput\d+of(?P<node>[\w:<>]{1,100}),)?"
    r"isatversion(?P<found>\d{1,18});expectedversion(?P<saved>\d{1,18})"
)
_DTYPES = {"BFloat16": "bfloat16", "Half": "float16", "Float": "float32", "Double": "float64"}


@dataclass(frozen=True)
class Raises:
    """An exception of this class whose message contains `text`."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type}: {self.text}"


@dataclass(frozen=True)
class Overwritten:
    """Autograd's version check, failing on this very tensor."""

    shape: tuple[int, ...]
    version: int
    expected: int
    node: str | None = None  # what the message says made the tensor, less its "Backward0"
    dtype: str | None = None  # None means the setup's

    @classmethod
    def parse(cls, message: str) -> Overwritten | None:
        found = _VERSION_ERROR.search("".join(message.split()))
        if found is None:
            return None
        return cls(
            shape=tuple(int(size) for size in found["shape"].split(",") if size),
            version=int(found["found"]),
            expected=int(found["saved"]),
            node=found["node"] and re.sub(r"Backward\d*$", "", found["node"]),
            dtype=next((dtype for name, dtype in _DTYPES.items() if name in found["type"]), found["type"]),
        )

    def __str__(self) -> str:
        return f"RuntimeError: {list(self.shape)} is at version {self.version}; expected {self.expected}"


@dataclass(frozen=True)
class WrongValues:
    """No error, and results that differ from the reference exactly as `predicted` computes them."""

    predicted: Callable[..., None]

    def __str__(self) -> str:
        return "no error, and the predicted wrong values"


@dataclass(frozen=True)
class NoGradient:
    """No error, and exactly these parameters are left without a gradient."""

    parameters: tuple[str, ...]
    warning: str | None = None  # part of a warning that must come with it

    def __str__(self) -> str:
        return f"no error, and no gradient for {', '.join(self.parameters)}"


@dataclass(frozen=True)
class Notes:
    """No error, the right gradients, and these values passed to `Run.note` on every rank."""

    values: Mapping[str, object]

    def __str__(self) -> str:
        return "no error; " + ", ".join(f"{name}={value!r}" for name, value in self.values.items())


Signature = Raises | Overwritten | WrongValues | NoGradient | Notes
