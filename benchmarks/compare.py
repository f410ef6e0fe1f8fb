"""What `compare` costs a job. Run: python benchmarks/compare.py [--device cuda]"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import ROOT, Table, call

from repros.compare import comparison
from repros.compare.recording import DEFAULT_STEPS, Look, Plan
from repros.compare.sides import Side

JOB = ROOT / "benchmarks" / "compared_job.py"
# Each with its target for a step. The larger ones have ten times the weights.
JOBS = {"resnet18": 3, "resnet18-x10": 3, "transformer": 5, "transformer-x10": 5}
_TURNS = 3


def megabytes(folder: Path) -> float:
    return sum(each.stat().st_size for each in folder.iterdir()) / 1e6


def cost(table: Table, name: str, device: str, folder: Path) -> None:
    words = [sys.executable, str(JOB), name, device, str(figures := folder / "figures.json")]
    side = Side(name, words, os.environ, folder, DEFAULT_STEPS + 1, 3600)
    plain, recorded = [], []
    for _ in range(_TURNS):
        call(words)
        plain.append(json.loads(figures.read_text()))
        (process,) = side.run("recording")
        recorded.append(json.loads(figures.read_text()))
    (seconds, peak), (own_seconds, own_peak) = (
        map(statistics.median, zip(*each, strict=True)) for each in (plain, recorded)
    )
    ratio, more, disk = own_seconds / seconds, own_peak / peak - 1, megabytes(process.path.parent)
    table.row(
        f"A recorded step of {name}",
        f"{ratio:.2f}x",
        f"plain {seconds * 1000:.0f} ms",
        f"{JOBS[name]}x",
        ratio <= JOBS[name],
    )
    table.row("Its peak memory", f"{more:+.1%}", f"plain {peak / 1e6:.0f} MB", "+10%", more <= 0.1)
    table.row(f"Its {DEFAULT_STEPS} steps on disk", f"{disk:.1f} MB", "", "50 MB", disk < 50)
    if not name.endswith("x10"):
        (leader,) = side.run("looking closer", Plan({process.name: Look(range(DEFAULT_STEPS))}, room=1 << 40))
        ratio, disk = json.loads(figures.read_text())[0] / seconds, megabytes(leader.path.parent) / DEFAULT_STEPS
        table.row("A step of its closer look, and its tensors", f"{ratio:.1f}x, {disk:.0f} MB", "", "", None)


def whole(table: Table, name: str, device: str, folder: Path) -> None:
    """Against the same job with another number of threads, which rounds in other ways."""
    words = [sys.executable, str(JOB), name, device, os.devnull]
    sides = (Side(each, words, {**os.environ, "OMP_NUM_THREADS": each}, folder, DEFAULT_STEPS, 3600) for each in "12")
    start = time.perf_counter()
    result = comparison.compare(*sides)
    errors = f"{result.rounding:.0e} in a stage and {result.drift:.0e} in the end"
    measured = f"{time.perf_counter() - start:.0f} s: {result.status}, {errors}"
    table.row(f"All of compare for {name}, on one thread and two", measured, "", "no difference", result.exit_code == 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    chosen = parser.parse_args().device
    with Table() as results:
        for measure, job in [*((cost, each) for each in JOBS), (whole, "resnet18"), (whole, "transformer")]:
            with tempfile.TemporaryDirectory() as temporary:
                measure(results, job, chosen, Path(temporary))
