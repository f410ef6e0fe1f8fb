"""Watch one Python of a job as `explain` does, and record its calls too."""

from __future__ import annotations

import importlib
from pathlib import Path

from repros.explainer.job import inside
from repros.watch.job.process import Process

RECORDER = "The recorder"


def watch(process: Process) -> None:
    settings, _, folder = process.argument.partition(";")

    def record(watch: object) -> None:
        importlib.import_module("repros.reduce.inside.recorder").Recorder(Path(folder), watch)

    inside.explain(process, settings, {RECORDER: record})
