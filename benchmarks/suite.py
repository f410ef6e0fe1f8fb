"""What the suite costs. Run: python benchmarks/suite.py [--device cuda]"""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from typing import get_args

from measure import REPROS, ROOT, Table, call, command_medians, medians, peak_memory, seconds

from repros.base.errors import ReprosError
from repros.suite import catalog
from repros.suite.choices import Device
from repros.suite.execution.machine import Machine
from repros.suite.runner import Suite, by_group

REPORTS = ["poseguider-batchnorm", "uniformer-dpe", "flux2-checkpoint", "hook-attributes"]
IMPORT = "import torch, torchvision, timm; from diffusers import Flux2Transformer2DModel"
PYTEST = [sys.executable, "-m", "pytest"]


def on_cpu(machine: Machine, target: str, met: bool) -> tuple[str, bool | None]:
    """A target that was set for a CPU says nothing about a GPU."""
    return (target, met) if machine.device == "cpu" else ("", None)


def four_cases(table: Table, machine: Machine) -> None:
    run, bare = [*REPROS, "run", "--device", machine.device, *REPORTS], [sys.executable, "-c", IMPORT]
    times = command_medians({"run": run, "import": bare}, rounds=5)
    ratio = times["run"] / times["import"]
    what = f"`repros run`, four reports, {len(catalog.select(REPORTS))} setups"
    measured, baseline = f"{times['run']:.1f} s, {ratio:.2f}x", f"import {times['import']:.1f} s"
    table.row(what, measured, baseline, *on_cpu(machine, "1.8x", ratio <= 1.8))
    ours, theirs = peak_memory(run) / 1e9, peak_memory(bare) / 1e9
    table.row("Its peak memory", f"{ours:.2f} GB", f"import {theirs:.2f} GB", *on_cpu(machine, "4 GB", ours < 4))


def kept_ranks(table: Table, machine: Machine) -> None:
    """One worker. A fresh pass ends the kept ranks, so each kept pass pays for starting its own."""

    def every_trial(processes: str) -> None:
        for trial in trials:
            result = suite.run(trial, processes=processes)
            if result.surprise or result.unanswered or result.leak:
                sys.exit(result.leak or result.account())

    trials = by_group(catalog.select())
    with Suite(machine=machine) as suite:
        passes = {processes: partial(every_trial, processes) for processes in ("kept", "fresh")}
        times = medians(passes, rounds=5 if machine.device == "cpu" else 1)
    gain = times["fresh"] / times["kept"]
    measured, baseline = f"{times['kept']:.1f} s, {gain:.1f}x faster", f"fresh {times['fresh']:.1f} s"
    table.row(f"The catalogue on kept ranks, {len(trials)} setups", measured, baseline, "2x", gain >= 2)


def spawned_rank(rank: int, store: str, device: str) -> None:
    import torch

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=device))
    torch.distributed.destroy_process_group()


def further_setup(table: Table, machine: Machine) -> None:
    import torch

    def spawn() -> None:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(spawned_rank, (f"{folder}/store", machine.device), nprocs=2)

    def fork() -> None:
        if (result := suite.run(trial)).outcome != "reproduced":
            sys.exit(result.account())

    if machine.exclusive:
        return  # the baseline's two ranks share a GPU
    (trial,) = catalog.select([str(ROOT / "benchmarks" / "empty_case.py")])
    with Suite(machine=machine, processes="fresh") as suite:
        times = medians({"fork": fork, "spawn": spawn}, rounds=7)
    share = times["spawn"] / times["fork"]
    measured, baseline = f"{times['fork']:.3f} s, 1/{share:.0f}", f"`spawn` {times['spawn']:.2f} s"
    table.row("An empty two-rank setup on fresh ranks", measured, baseline, *on_cpu(machine, "1/20", share >= 20))


def help_text(table: Table, machine: Machine) -> None:
    times = command_medians({"help": [*REPROS, "--help"], "python": [sys.executable, "-c", ""]}, rounds=11)
    baseline = f"Python {times['python']:.2f} s"
    table.row("`repros --help`", f"{times['help']:.2f} s", baseline, "0.5 s", times["help"] < 0.5)


def case_tests(table: Table, machine: Machine) -> None:
    pytest = [*PYTEST, "-n", "auto", "-m", "case", "--device", machine.device]
    kept, fresh = seconds(partial(call, pytest)), seconds(partial(call, [*pytest, "--processes", "fresh"]))
    target = ("45 s on an H100", kept <= 45) if machine.device == "cuda" else ("", None)
    table.row("`pytest -n auto -m case`", f"{kept:.0f} s", f"fresh {fresh:.0f} s", *target)


def whole_suite(table: Table, machine: Machine) -> None:
    pytest = [*PYTEST, "--device", machine.device]
    serial = seconds(partial(call, pytest))
    (parallel,) = medians({"parallel": partial(call, [*pytest, "-n", "auto"])}, rounds=3, warm_up=0).values()
    target = on_cpu(machine, "240 s", parallel <= 240)
    table.row("`pytest -n auto`", f"{parallel:.0f} s", f"`pytest` {serial:.0f} s", *target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=get_args(Device), default="cpu")
    try:
        with Suite(parser.parse_args().device) as probe:
            found = probe.machine
    except ReprosError as error:
        parser.exit(error.exit_code, f"{error}\n")
    print(found)
    with Table() as table:
        for benchmark in (four_cases, kept_ranks, further_setup, help_text, case_tests, whole_suite):
            benchmark(table, found)
