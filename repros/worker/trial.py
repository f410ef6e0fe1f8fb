"""Take one trial from its declaration to its result."""

from __future__ import annotations

import contextlib
import importlib
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from repros import compat
from repros.catalog.trial import Trial
from repros.execution.forks import Lost, run_forked
from repros.execution.machine import Machine
from repros.execution.placement import place
from repros.judging.verdict import Verdict, is_raised_by, judge
from repros.results import Result
from repros.versions import installed, within
from repros.worker.rank import Observer, Report, leave_group, run_rank


def _skip_reason(trial: Trial, machine: Machine, packages: Mapping[str, str]) -> str | None:
    if trial.variant.cuda_only and machine.device != "cuda":
        return "needs CUDA"
    for package in trial.variant.needs:
        if package.name not in packages or not within(packages[package.name], package.since):
            return f"needs {package} (found {packages.get(package.name, 'none')})"
    if machine.device == "cpu":
        return compat.missing_on_cpu(trial.setup.dtype, trial.setup.scaler)
    if trial.setup.dtype == "bfloat16" and not machine.bfloat16:
        return "needs a GPU with bfloat16"
    return None


def _preload(trial: Trial, machine: Machine) -> None:
    """Import here what every rank would otherwise import for itself."""
    modules = compat.lazy_modules()
    # Some libraries ask CUDA for its devices on import, and no later fork could then use one.
    if machine.device == "cpu":
        modules += [package.module for package in trial.variant.needs if package.module]
    for module in modules:
        with contextlib.suppress(Exception):  # a rank meets the same error, and reports it
            importlib.import_module(module)


def run_trial(
    trial: Trial, machine: Machine, *, slot: int, timeout: float, observe: Observer, caller: Any = None
) -> Result:
    variant, setup = trial.variant, trial.setup
    result = partial(Result, trial.case.name, variant.name, variant.role, setup)
    names = [package.name for package in variant.needs] + [fails.package for fails in variant.fails]
    packages = {name: version for name in names if (version := machine.packages.get(name) or installed(name))}
    if reason := _skip_reason(trial, machine, packages):
        return result("skipped", "skipped", reason)

    # Outside its version range a failure still counts as reproduced: that is how a range is found wrong.
    expected = variant.expected_failure(setup, machine.device, packages)
    candidates = [
        index
        for index, fails in enumerate(variant.fails)
        if (fails is expected if expected else fails.covers(setup, machine.device))
    ]
    signatures = [variant.fails[index].signature for index in candidates]

    def is_unrelated_error(report: Report) -> bool:
        raised = report.evidence.raised
        return raised is not None and not any(is_raised_by(each, raised, setup) for each in signatures)

    _preload(trial, machine)
    placement = place(setup.ranks, len(machine.free_gpu_memory), slot)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        rank = partial(run_rank, trial, candidates, placement, Path(name), observe)
        tasks = [partial(rank, index) for index in range(len(placement.devices))]
        try:
            reports = run_forked(
                tasks,
                Path(name),
                timeout,
                teardown=leave_group,
                is_decisive=is_unrelated_error,
                caller=caller,
                await_exit=machine.device == "cuda",  # the next trial may need that GPU memory
            )
            verdict = judge(signatures, setup, [report.evidence for report in reports], reports[0].references)
        except Lost as lost:
            reports, verdict = [], Verdict("error", str(lost), lost.log)
    return result(
        verdict.outcome,
        "reproduced" if expected else "clean",
        verdict.detail,
        seconds=round(time.perf_counter() - start, 3),
        signature=str(expected.signature) if expected else "",
        backend=placement.backend or "",
        traceback=verdict.traceback,
        findings=[finding for report in reports for finding in report.findings],
    )
