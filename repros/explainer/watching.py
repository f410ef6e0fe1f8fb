"""Join the runtime and the detectors, for as long as any block is open."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from repros.explainer import detectors
from repros.explainer.explanation import Explanation
from repros.explainer.settings import Settings
from repros.watch.blocks import Block
from repros.watch.session import Session

_session = Session()
_lock = threading.RLock()
_subscribed: set[str] = set()


def exiting(status: int) -> None:
    _session.runtime.exit.status = status


def has_doubts() -> bool:
    """Whether a detector holds what may yet be a finding."""
    return bool(_session.runtime.unsettled or _session.runtime.readings)


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """The patches, which watch nothing while no block is open."""
    with _lock:
        _session.patches.hold()
    try:
        yield
    finally:
        with _lock:
            _session.patches.release()


@contextlib.contextmanager
def watching(
    explanation: Explanation,
    settings: Settings,
    whole_process: bool = False,
    on_step: Callable[[], object] = lambda: None,
) -> Iterator[None]:
    block = Block(explanation, settings, whole_process, on_step)
    with in_place():
        try:
            with _lock:
                _session.open(block)
                for kind in settings.kinds:
                    if kind not in _subscribed:
                        _subscribed.add(kind)
                        detectors.load(kind)(_session.runtime)
            with _session.threads.watched([block]):
                _session.begin()
                yield
        finally:
            with _lock:
                _session.close(block)
                if not _session.runtime.blocks:
                    _subscribed.clear()
