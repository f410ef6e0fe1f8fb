"""Tell the job's exceptions, which only pass through our code, from our own. This needs no torch."""

import inspect
import signal
import traceback
from types import FrameType


def _is_handling_a_signal(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. It may have dropped that, or else have unregistered itself."""
    if str(frame.f_globals.get("__name__")).startswith("repros."):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *(more if type(more := values.get(rest or "")) is tuple else ())]
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(each is frame.f_back for each in given) or any(
        getattr(handler, "__code__", None) is frame.f_code for handler in handlers
    )


def is_the_jobs(error: BaseException) -> bool:
    """Ctrl-C, or whatever else a signal handler has raised."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, Exception) or any(map(_is_handling_a_signal, frames))


def last_line(error: BaseException) -> str:
    return traceback.format_exception_only(error)[-1].strip()
