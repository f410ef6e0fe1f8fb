"""What the parts of the runtime share, and all that a detector may ask of it."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType

import torch
from torch import Tensor

from repros.watch import keys
from repros.watch.backwards import Caller, Callers
from repros.watch.blocks import Audience, Block
from repros.watch.closely import Closely
from repros.watch.events import BackwardStart, Checkpoint, Events, Operation, Saved, Write
from repros.watch.exit import Exit
from repros.watch.flow import Flow
from repros.watch.readings import Readings
from repros.watch.sites import Site, calling_the_engine, is_in_inductor, locate

_CAPTURED = "A CUDA graph was captured. No values are checked during its capture, and its replays are not watched."
COMPILED = "Compiled code ran. Its saved tensors are checked, but nothing inside it is, and no line there can be named."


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
        self.caller: Caller | None = None  # while it runs a backward of its own
        self.grad_off: Site | None = None  # where gradients were turned off


class Runtime:
    def __init__(self) -> None:
        self.events = Events()
        self.thread = PerThread()
        self.blocks: list[Block] = []
        self.callers = Callers()
        self.saving_threads: set[int] = set()
        self.running: list[BackwardStart] = []  # every backward, inner ones too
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
        """The outermost one that this thread is in, as its caller or as a device's thread."""
        caller = self.thread.caller or self.callers.current()
        return caller.start if caller else None

    def served(self) -> Caller | None:
        """On a device's thread: the thread that it works for now."""
        return None if self.thread.caller else self.callers.current()

    def here(self, frame: FrameType | None = None) -> Site | None:
        """The user's line. In a checkpoint of library code, that is the line that made the checkpoint."""
        frame = frame or sys._getframe(1)
        if beneath := self.thread.beneath:
            return locate(frame, *beneath)
        if self.running and (backward := self.backward):
            return locate(frame, calling_the_engine(frame), backward.site)
        return locate(frame)

    def concerned(self) -> list[Block]:
        """The open blocks that this thread works for, or all of them if that is not known."""
        own: Sequence[Block] = self.thread.blocks
        if not own and (caller := self.served()):
            own = caller.blocks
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
        """Whether we must neither make nor read a tensor now.

        In a CUDA graph's capture a read is an error, and any kernel of ours would become part of the graph. Inductor
        may be warming one up, in a memory pool that refuses any tensor that outlives the call.
        """
        if is_in_inductor():
            self.note(COMPILED)
            return True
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
