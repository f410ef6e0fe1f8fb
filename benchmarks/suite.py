"""What the suite costs, on the CPU. Run: python benchmarks/suite.py"""

from __future__ import annotations

import sys
import tempfile

from measure import REPROS, ROOT, Table, call, command_medians, medians, peak_memory, seconds

from repros import catalog
from repros.suite import Suite

REPORTS = ["poseguider-batchnorm", "uniformer-dpe", "flux2-checkpoint", "hook-attributes"]
IMPORT = "import torch, torchvision, timm; from diffusers import Flux2Transformer2DModel"


def four_cases(table: Table) -> None:
    run, bare = [*REPROS, "run", "--device", "cpu", *REPORTS], [sys.executable, "-c", IMPORT]
    times = command_medians({"run": run, "import": bare}, rounds=5)
    ratio = times["run"] / times["import"]
    what = f"`repros run`, four reports, {len(catalog.select(REPORTS))} setups"
    table.row(what, f"{times['run']:.1f} s, {ratio:.2f}x", f"import {times['import']:.1f} s", "2.5x", ratio <= 2.5)
    ours, theirs = peak_memory(run) / 1e9, peak_memory(bare) / 1e9
    table.row("Its peak memory", f"{ours:.2f} GB", f"import {theirs:.2f} GB", "4 GB", ours < 4)


def spawned_rank(rank: int, store: str) -> None:
    import torch

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    torch.distributed.destroy_process_group()


def further_setup(table: Table) -> None:
    import torch

    def spawn() -> None:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(spawned_rank, (f"{folder}/store",), nprocs=2)

    def fork() -> None:
        if (result := suite.run(trial)).outcome != "reproduced":
            sys.exit(result.account())

    (trial,) = catalog.select([str(ROOT / "benchmarks" / "empty_case.py")])
    with Suite("cpu") as suite:
        times = medians({"fork": fork, "spawn": spawn}, rounds=7)
    share = times["spawn"] / times["fork"]
    measured, baseline = f"{times['fork']:.3f} s, 1/{share:.0f}", f"`spawn` {times['spawn']:.2f} s"
    table.row("A further, empty two-rank setup", measured, baseline, "1/20", share >= 20)


def help_text(table: Table) -> None:
    times = command_medians({"help": [*REPROS, "--help"], "python": [sys.executable, "-c", ""]}, rounds=11)
    baseline = f"Python {times['python']:.2f} s"
    table.row("`repros --help`", f"{times['help']:.2f} s", baseline, "0.5 s", times["help"] < 0.5)


def whole_suite(table: Table) -> None:
    pytest = [sys.executable, "-m", "pytest", "--device", "cpu"]
    serial, parallel = seconds(lambda: call(pytest)), seconds(lambda: call([*pytest, "-n", "auto"]))
    table.row("`pytest -n auto`, all of it", f"{parallel:.0f} s", f"`pytest` {serial:.0f} s", "180 s", parallel < 180)


if __name__ == "__main__":
    with Table() as table:
        for benchmark in (four_cases, further_setup, help_text, whole_suite):
            benchmark(table)
