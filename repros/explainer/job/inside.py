"""Watch one Python of a job, and send its explanation whenever that changes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from repros.explainer import require_torch
from repros.explainer.explanation import Announcer, Explanation
from repros.explainer.settings import Settings
from repros.explainer.watching import ExplainedBlock
from repros.watch import start
from repros.watch.job.process import Process


def watch(process: Process) -> None:
    explain(process, process.argument, {})


def explain(process: Process, argument: str, others: Mapping[str, Callable[[Any], object]]) -> None:
    """`others` subscribe beside the detectors."""
    require_torch(sys.modules["torch"].__version__)
    settings, announce = Settings.parse(argument), Announcer()

    def send(explanation: Explanation) -> None:
        if not process.link.send(explanation.as_json()):
            announce(explanation)

    block = ExplainedBlock(Explanation(send), settings, process.is_whole, process.stepping)
    block.on_table = lambda part: process.link.send({"table_part": part})
    block.others = others
    start.keep_patches(process.patches)
    if process.watching.enter_context(block.watched()):
        process.block = block
