"""How long `reduce` takes, from the command to a checked script. Run: python benchmarks/reduce.py [--device cuda]"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import REPROS, ROOT, Table, call, seconds

JOB = ROOT / "benchmarks" / "reduced_job.py"
_SECONDS, _DEEPER = 60, 10


def measured(table: Table, name: str, depth: int, device: str, limit: float) -> float:
    job = [sys.executable, str(JOB), name, str(depth), device]
    plain = seconds(partial(subprocess.run, job, capture_output=True))
    with tempfile.TemporaryDirectory() as folder:
        outputs = ["-o", Path(folder, "repro.py"), "--json", path := Path(folder, "result.json")]
        took = seconds(partial(call, [*REPROS, "reduce", *outputs, "--", *job]))
        result = json.loads(path.read_text())
    facts = f"{took:.0f} s: {result['calls']} calls to {result['lines']} lines, in {result['trials']} trials"
    what = name if depth == 1 else f"{name}, {depth} times as deep"
    table.row(what, facts, f"the job {plain:.0f} s", f"{limit:.0f} s", took <= limit)
    return took


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    chosen = parser.parse_args().device
    with Table() as results:
        for model in ("ResNet-18", "GPT-2"):
            measured(results, model, _DEEPER, chosen, _DEEPER * measured(results, model, 1, chosen, _SECONDS))
