"""The values that the command line and the pytest plugin both accept. Every pytest loads this: import little."""

from typing import Literal

from repros.base.errors import WrongCall

Device = Literal["auto", "cpu", "cuda"]
Size = Literal["small", "reported"]
Processes = Literal["auto", "kept", "fresh"]
DEFAULT_TIMEOUT = 120.0  # seconds, for one setup


def check_positive(option: str, value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1e6:  # NaN fails this too
        raise WrongCall(f"{option} cannot be {value:g}. Give a number above 0, and up to a million.")
    return value
