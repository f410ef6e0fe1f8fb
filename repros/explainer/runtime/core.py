"""What the parts of the runtime share, and all that a detector may ask of it."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType

import torch
from torch import Tensor

from repros.explainer.runtime import keys
from repros.explainer.runtime.blocks import Audience, Block
from repros.explainer.runtime.closely import Closely
from repros.explainer.runtime.events import BackwardStart, Checkpoint, Events, Operation, Saved, Write
from repros.explainer.runtime.exit import Exit
from repros.explainer.runtime.flow import Flow
from repros.explainer.runtime.readings import Readings
from repros.explainer.runtime.sites import Site, locate

_CAPTURED = "A CUDA graph was captured. No values are checked during its capture, and its replays are not watched."


class PerThread(threading.local):
    """Autograd copies its own thread state to the thread that runs backward, but not this."""

    def __init__(self) -> None:
        self.watched = False
        self.blocks: list[Block] = []  # its own, and those of the thread that gave it its work
        self.shed: Callable[[], None] | None = None  # ends the watch of a thread that may outlive every block
        self.hooks: list[Callable[[], None] | None] = []  # one for each pair of the user's: what its end must call
        self.pushed: list[tuple[Callable[..., object], ...]] = []  # those of them that began under its watch
        self.hooks_lifted = False
        self.checkpoints: list[Checkpoint] = []
        self.beneath: tuple[CodeType, Site | None] | None = None  # what runs a checkpoint's function, and its line
        self.watchers: list[Callable[[Operation], None]] = []
        self.writing: Write | None = None
        self.unpacking: list[tuple[object, CodeType]] = []  # the unpack hooks that are running
        self.originals: list[Tensor | None] | None = None  # filled while saved tensors are read from Python
        self.substitutes: Mapping[Saved, Tensor] | None = None
        self.last_save: tuple[object, Site | None] = None, None  # which call it was, and its line
        self.saving_inputs = False
        self.hears_every_read = False
        self.backward: BackwardStart | None = None
        self.grad_off: Site | None = None  # where gradients were turned off


class Runtime:
    def __init__(self) -> None:
        self.events = Events()
        self.thread = PerThread()
        self.blocks: list[Block] = []
        self.backwards: list[tuple[BackwardStart, Sequence[Block]]] = []  # the outermost ones that are running
        self.saving_threads: set[int] = set()
        self.running: list[BackwardStart] = []  # inner ones too
        self.unsettled: set[object] = set()  # detectors that hold what may yet be a finding
        self.exit = Exit()
        self.readings = Readings(self.note, self.is_capturing)
        self.closely, self.flow = Closely(self.blocks, lambda: bool(self.thread.watchers)), Flow()

    def is_close(self) -> bool:
        """Whether operators are being followed now."""
        return self.closely.is_on and not self.is_capturing()

    def follow(self) -> Flow:
        """No step is watched closely unless a detector has called this."""
        self.closely.is_needed = True
        return self.flow

    @property
    def backward(self) -> BackwardStart | None:
        """The outermost one. A device's thread cannot tell whose it runs, and takes the latest."""
        latest = self.backwards[-1:] if in_backward() else ()
        return self.thread.backward or (latest[0][0] if latest else None)

    def here(self, frame: FrameType | None = None) -> Site | None:
        """The user's line. In a checkpoint of library code, that is the line that made the checkpoint."""
        if beneath := self.thread.beneath:
            return locate(frame or sys._getframe(1), *beneath)
        backward = self.backward if self.backwards else None
        return locate(frame or sys._getframe(1), None, backward.site if backward else None)

    def concerned(self) -> list[Block]:
        """The open blocks that this thread works for, or all of them if that is not known."""
        own: Sequence[Block] = self.thread.blocks
        if not own and in_backward():
            own = [block for _, blocks in self.backwards for block in blocks]
        blocks = list(self.blocks)
        if any(block in own for block in blocks):
            return [block for block in blocks if block in own or block.whole_process]
        return blocks

    def audience(self) -> Audience:
        return Audience(self.concerned())

    def note(self, text: str) -> None:
        """Say what could not be watched. The explanation is then not complete."""
        for block in self.concerned():
            block.explanation.note(text)

    def is_in_operation(self) -> bool:
        """Whether an operator is running that will be an `Operation`."""
        return bool(keys.is_excluded(keys.OPERATIONS))

    def is_capturing(self) -> bool:
        """In a CUDA graph's capture a read is an error, and any kernel of ours would become part of the graph."""
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if capturing:
            self.note(_CAPTURED)
        return capturing

    @contextlib.contextmanager
    def substituting(self, values: Mapping[Saved, Tensor]) -> Iterator[None]:
        """For running a node again: it unpacks these, and no hook or detector hears of it."""
        self.thread.substitutes = values
        try:
            yield
        finally:
            self.thread.substitutes = None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
