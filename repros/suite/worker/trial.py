"""Take one trial from its declaration to its result."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from repros.base.messages import machine_trouble
from repros.base.versions import installed
from repros.harness.case import Fails
from repros.harness.signatures import Hangs
from repros.suite.catalog.trial import Trial
from repros.suite.execution.forks import CallResult, ExpectedHang
from repros.suite.execution.ranks import Ranks
from repros.suite.judging.verdict import Verdict, judge
from repros.suite.protocol import RunTrial
from repros.suite.results import Result
from repros.suite.worker.hangs_and_crashes import HangsAndCrashes
from repros.suite.worker.rank import findings_in, run_rank
from repros.suite.worker.skips import unmet_needs

_HANG_SECONDS = 1.0
_EXPLAINED_HANG_SECONDS = 2.5  # `explain` compares the ranks once they have been quiet for a second


def _errors(calls: Sequence[CallResult]) -> Iterable[tuple[str, str]]:
    """The message and the traceback of each error on any rank, except the case's own failure."""
    for call in calls:
        if call.failed:
            yield call.detail, call.log
        elif call.status == "finished" and not (rank := call.value).is_expected_error:
            runs = [rank.record, *rank.all_shards.values(), *rank.own_shard.values(), rank.float64]
            yield from ((run.raised.message, run.raised.traceback) for run in runs if run and run.raised)


def _run(trial: Trial, request: RunTrial, ranks: Ranks, failures: Sequence[Fails], folder: Path) -> tuple[Verdict, str]:
    """The verdict, and the backend. Any of `failures` counts as reproduced."""
    unfinished = HangsAndCrashes(request.path, request.text, [fails.signature for fails in failures], folder)
    placement, hang = request.machine.place(trial.setup.ranks, request.slot), None
    if any(isinstance(fails.signature, Hangs) for fails in failures):
        hang = ExpectedHang(_EXPLAINED_HANG_SECONDS if request.explain else _HANG_SECONDS, unfinished.is_expected_hang)
        placement = replace(placement, backend=placement.backend and "gloo")  # a rank that waits for NCCL spins
    positions = [position for position, fails in enumerate(trial.variant.fails) if any(fails is f for f in failures)]
    calls = ranks.run(
        partial(run_rank, request, positions, folder),
        placement,
        keep=request.processes == "kept",
        modules=trial.libraries,
        timeout=request.timeout,
        is_fatal=lambda rank: rank.has_unexpected_error,
        hang=hang,
    )
    for message, traceback in _errors(calls):
        if cause := machine_trouble(f"{message}\n{traceback}"):  # a library may wrap the error in its own
            return Verdict("skipped", f"no answer: {cause}", traceback), placement.backend
    finished = [call.value for call in calls if call.status == "finished"]
    return unfinished.verdict(calls) or judge(failures, trial.setup, finished), placement.backend


def run_trial(trial: Trial, request: RunTrial, ranks: Ranks) -> Result:
    variant, setup, machine = trial.variant, trial.setup, request.machine
    names = [package.name for package in variant.needs] + [fails.package for fails in variant.fails]
    packages = {name: version for name in names if (version := machine.packages.get(name) or installed(name))}
    if need := next(unmet_needs(trial, machine, packages), None):
        return Result.of(trial, "skipped", "skipped", f"needs {need}", processes=request.processes)

    # Outside its version range a failure still counts as reproduced: that is how a range is found wrong.
    expected = variant.expected_failure(setup, machine.device, packages)
    failures = [expected] if expected else [fails for fails in variant.fails if fails.covers(setup, machine.device)]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        verdict, backend = _run(trial, request, ranks, failures, Path(folder))
        findings = findings_in(Path(folder))
    return Result.of(
        trial,
        verdict.outcome,
        "reproduced" if expected else "clean",
        verdict.detail,
        seconds=round(time.perf_counter() - start, 3),
        signature=expected.expectation if expected else "",
        backend=backend,
        traceback=verdict.traceback,
        findings=findings,
        processes=request.processes,
        unanswered=verdict.outcome == "skipped",
    )
