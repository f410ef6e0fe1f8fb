"""Start the recorder, once this Python has imported torch."""

from __future__ import annotations

import importlib
import pickle
import sys
from functools import partial
from pathlib import Path

from repros.base.versions import OLDEST_TORCH_TO_EXPLAIN, within
from repros.compare.recording import PLAN
from repros.watch import start
from repros.watch.blocks import Block
from repros.watch.job import seeding
from repros.watch.job.process import Process


class _RecordedBlock(Block):
    def __init__(self, process: Process) -> None:
        super().__init__(range(0), whole_process=True)
        self._process = process

    def steps_changed(self) -> None:
        self._process.stepping()

    def closed(self, has_failed: bool) -> None:
        pass

    def note(self, text: str) -> None:
        """These are about saved tensors, which a recording has no use for."""

    def broke(self, text: str, subscriber: str | None = None) -> None:
        self._process.link.send({"notes": [text], "broken": True})


def watch(process: Process) -> None:
    torch, folder = sys.modules["torch"], Path(process.argument)
    if not within(torch.__version__, since=OLDEST_TORCH_TO_EXPLAIN):
        raise RuntimeError(f"compare needs torch {OLDEST_TORCH_TO_EXPLAIN} or later, and this is {torch.__version__}")
    torch.manual_seed(seed := seeding.own_seed())
    block, plan = _RecordedBlock(process), pickle.loads((folder / PLAN).read_bytes())
    recorder = partial(importlib.import_module("repros.compare.inside.recorder").Recorder, block, folder, plan, seed)
    start.keep_patches(process.patches)
    if process.watching.enter_context(start.watching(block, {"The recorder": recorder})):
        process.block = block
