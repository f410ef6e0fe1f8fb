"""What all parts of a watch share."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from repros.explainer.findings import Explanation, Finding
from repros.explainer.ledger import Ledger
from repros.explainer.sites import Site, locate

if TYPE_CHECKING:
    from repros.explainer.blocks import Block
    from repros.explainer.replay import Replay


class PerThread(threading.local):
    """Autograd copies its own thread state to the thread that runs backward, but not this."""

    def __init__(self) -> None:
        self.watched = False
        self.hooks: list[Block | None] = []  # one per pair of the user's hooks in force; a checkpoint's has a block
        self.blocks: list[Block] = []  # the checkpoints that are running, outermost first
        self.unpacking: list[tuple[Block | None, Any]] = []  # the user's unpack hooks that are running, with frames
        self.originals: list[torch.Tensor | None] | None = None  # filled while saved tensors are read from Python
        self.last_save: tuple[object, Site | None] = None, None  # which call it was, and its line
        self.saving_inputs = False
        self.hooks_lifted = False
        self.replay: Replay | None = None


@dataclass
class State:
    explanations: list[Explanation] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    thread: PerThread = field(default_factory=PerThread)
    backward_site: Site | None = None
    keeps_graph: bool = False
    failed_version_check: bool = False
    reported: set[tuple[object, ...]] = field(default_factory=set)

    def here(self) -> Site | None:
        """The user's line. In a recomputation of library code, that is the line that made the checkpoint."""
        for block in reversed(self.thread.blocks):
            if block.recomputing_in is not None:
                return locate(sys._getframe(2), block.recomputing_in, block.site)
        return locate(sys._getframe(2), None, self.backward_site)

    def is_new(self, *facts: object) -> bool:
        """Describing a finding is slow, so one that repeats every step is described once."""
        key = tuple(fact[:2] if isinstance(fact, Site) else fact for fact in facts)
        known = key in self.reported
        self.reported.add(key)
        return not known

    def report(self, finding: Finding) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        for explanation in self.explanations:
            explanation.add({**finding, "rank": torch.distributed.get_rank() if distributed else 0})

    def note(self, text: str) -> None:
        for explanation in self.explanations:
            explanation.note(text)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
