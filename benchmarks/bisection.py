"""A real bisection, cold and cached, beside the same probes by hand. Run: python benchmarks/bisection.py

It downloads each release six times, and needs about 35 GB of temporary space.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import REPROS, Table, call, command_medians, seconds
from uv import find_uv_bin

from repros.releases.environments.cache import Cache

ROUNDS = 3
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


def by_hand(probes: list[tuple[Path, list[str], int]]) -> float:
    """Seconds for the same runs with uv: the same Pythons and versions, with one download cache for them all."""
    with tempfile.TemporaryDirectory() as name:

        def probe_all() -> None:
            for number, (python, pins, runs) in enumerate(probes):
                environment, uv = Path(name, str(number)), [find_uv_bin(), "--cache-dir", Path(name, "cache")]
                call([*uv, "venv", "--python", python, environment])
                call([*uv, "pip", "install", "--python", environment, *pins])
                for _ in range(runs):
                    call(run_subject(environment))

        return seconds(probe_all)


def cold_and_by_hand(bisect: list[str], result: Path) -> tuple[float, float]:
    Cache().clean()
    os.sync()  # or one side would pay for writing what the other downloaded
    cold = seconds(partial(call, bisect))
    entries = {dict(entry.distributions)["torch"]: entry for entry in Cache().entries()}
    probes = []
    for probe in json.loads(result.read_text())["probes"]:
        if (entry := entries.get(probe["version"])) is None:
            sys.exit(f"The environment of {probe['version']} did not stay cached. Raise REPROS_CACHE_GB.")
        pins = [f"{package}=={version}" for package, version in sorted(entry.distributions)]
        probes.append(((entry.path / "bin" / "python").resolve(), pins, probe["runs"]))
    os.sync()
    return cold, by_hand(probes)


def main(table: Table, folder: Path) -> None:
    os.environ |= {"REPROS_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    result = folder / "result.json"
    bisect = [*REPROS, "bisect", *RANGE, "--json", str(result), "--", "python", "-c", SUBJECT]
    rounds = [cold_and_by_hand(bisect, result) for _ in range(ROUNDS)]
    cold, uv = (statistics.median(side) for side in zip(*rounds, strict=True))
    probes = json.loads(result.read_text())["probes"]
    runs = sum(probe["runs"] for probe in probes)
    name = f"Cold bisection, {len(probes)} probes and {runs} runs"
    table.row(name, f"{cold:.0f} s, {cold / uv:.2f}x", f"uv by hand {uv:.0f} s", "1.1x", cold <= 1.1 * uv)

    subjects = {dict(entry.distributions)["torch"]: run_subject(entry.path) for entry in Cache().entries()}
    times = command_medians({"bisect": bisect, **subjects}, rounds=ROUNDS)
    own = sum(times[probe["version"]] * probe["runs"] for probe in probes) / runs
    added = times["bisect"] / runs - own
    table.row("Added to a cached run", f"{added:.2f} s", f"the subject {own:.2f} s", "1 s", added < 1)


if __name__ == "__main__":
    with Table() as table, tempfile.TemporaryDirectory() as name:
        main(table, Path(name))
