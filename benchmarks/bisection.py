"""A real bisection, cold and cached, beside the same probes by hand. Run: python benchmarks/bisection.py

It downloads each release three times, and needs about 45 GB of temporary space.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measure import REPROS, Table, call, command_medians, seconds
from uv import find_uv_bin

from repros.releases.cache import Cache, Entry

RANGE = ["--old", "2.9.0", "--new", "2.12.1"]
# Passes from 2.11: earlier, autocast's cache keeps a weight that was cast under no_grad.
SUBJECT = """
import torch
layer, x = torch.nn.Linear(2, 2), torch.ones(2)
with torch.autocast("cpu"):
    with torch.no_grad():
        layer(x)
    assert layer(x).requires_grad
"""


def run_subject(environment: Path) -> list[str]:
    return [str(environment / "bin" / "python"), "-c", f"try: exec({SUBJECT!r})\nexcept AssertionError: pass"]


def with_pip(python: Path, pins: list[str], environment: Path, cache: Path) -> None:
    call([python, "-m", "venv", environment])
    call([environment / "bin" / "pip", "install", "--cache-dir", cache, *pins])


def with_uv(python: Path, pins: list[str], environment: Path, cache: Path) -> None:
    call([find_uv_bin(), "venv", "--cache-dir", cache, "--python", python, environment])
    call([find_uv_bin(), "pip", "install", "--cache-dir", cache, "--python", environment, *pins])


def by_hand(install: Callable[[Path, list[str], Path, Path], None], entries: list[Entry]) -> float:
    """Seconds for the same probes: the same Pythons and versions, with one download cache for them all."""
    total = 0.0
    with tempfile.TemporaryDirectory() as name:
        environment, cache = Path(name, "environment"), Path(name, "cache")
        for entry in entries:
            python = (entry.path / "bin" / "python").resolve()
            pins = [f"{package}=={version}" for package, version in sorted(entry.distributions)]
            total += seconds(partial(install, python, pins, environment, cache))
            total += seconds(partial(call, run_subject(environment)))
            shutil.rmtree(environment)
    return total


def main(table: Table, folder: Path) -> None:
    os.environ |= {"REPROS_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    result = folder / "result.json"
    bisect = [*REPROS, "bisect", *RANGE, "--json", str(result), "--", "python", "-c", SUBJECT]
    cold = seconds(partial(call, bisect))
    probes, entries = len(json.loads(result.read_text())["probes"]), Cache().entries()
    if len(entries) != probes:
        sys.exit(f"Only {len(entries)} of {probes} environments stayed cached. Raise REPROS_CACHE_GB.")

    subjects = {entry.path.name: run_subject(entry.path) for entry in entries}
    times = command_medians({"bisect": bisect, **subjects}, rounds=3)
    own = sum(times[name] for name in subjects) / probes
    added = times["bisect"] / probes - own
    table.row("Added to a cached probe", f"{added:.2f} s", f"the subject {own:.2f} s", "1 s", added < 1)

    uv, pip = by_hand(with_uv, entries), by_hand(with_pip, entries)
    measured = f"{cold:.0f} s, {pip / cold:.1f}x faster"
    baseline = f"venv and pip {pip:.0f} s; uv by hand {uv:.0f} s, {pip / uv:.1f}x"
    table.row(f"Cold bisection, {probes} probes", measured, baseline, "5x", pip >= 5 * cold)


if __name__ == "__main__":
    with Table() as table, tempfile.TemporaryDirectory() as name:
        main(table, Path(name))
