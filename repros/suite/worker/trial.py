"""Take one trial from its declaration to its result."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from repros import compat
from repros.base.messages import machine_trouble
from repros.base.versions import installed, within
from repros.harness.signatures import Hangs
from repros.suite.catalog.trial import Trial
from repros.suite.execution.machine import Machine
from repros.suite.execution.placement import place
from repros.suite.execution.processes import Ending, Stall
from repros.suite.execution.ranks import Ranks
from repros.suite.judging.verdict import Verdict, judge
from repros.suite.results import Result
from repros.suite.worker.endings import Endings
from repros.suite.worker.finish_line import FinishLine
from repros.suite.worker.rank import Part, findings_in, play

_STALL_SECONDS = 1.0
_EXPLAINED_STALL_SECONDS = 2.5  # `explain` compares the ranks once they have been quiet for a second


@dataclass(frozen=True)
class Job:
    trial: Trial
    text: str  # of its case file
    machine: Machine
    slot: int
    timeout: float
    explain: bool


def _skip_reason(trial: Trial, machine: Machine, packages: Mapping[str, str]) -> str | None:
    if trial.variant.cuda_only and machine.device != "cuda":
        return "needs CUDA"
    for package in trial.variant.needs:
        if package.name not in packages or not within(packages[package.name], package.since):
            return f"needs {package} (found {packages.get(package.name, 'none')})"
    if reason := compat.missing_to_wrap(machine.device, trial.setup.fsdp, trial.setup.compile != "none"):
        return reason
    if machine.device == "cpu":
        return compat.missing_on_cpu(trial.setup.dtype, trial.setup.scaler)
    if trial.setup.dtype == "bfloat16" and not machine.bfloat16:
        return "needs a GPU with bfloat16"
    if machine.exclusive and trial.setup.ranks > machine.gpus:
        return f"needs {trial.setup.ranks} GPUs, because one in exclusive-process mode takes a single rank"
    if trial.setup.fsdp and place(trial.setup.ranks, machine.gpus, mig=machine.mig).backend != "nccl":
        return f"needs {trial.setup.ranks} whole GPUs, because FSDP2 on CUDA is made for NCCL"
    return None


def _errors(endings: Sequence[Ending]) -> Iterable[tuple[str, str]]:
    """The message and the traceback of all that went wrong on any rank, bar the case's own failure."""
    for ending in endings:
        if ending.is_lost:
            yield ending.detail, ending.log
        elif ending.how == "finished" and not (testimony := ending.value).is_foreseen:
            runs = [testimony.evidence, *testimony.together.values(), *testimony.apart.values(), testimony.float64]
            yield from ((run.raised.message, run.raised.traceback) for run in runs if run and run.raised)


def _no_answer(endings: Sequence[Ending]) -> Verdict | None:
    for message, traceback in _errors(endings):
        if cause := machine_trouble(f"{message}\n{traceback}"):  # a library may wrap the error in its own
            return Verdict("skipped", f"no answer: {cause}", traceback)
    return None


def _run(job: Job, ranks: Ranks, processes: str, failures: Sequence[int], folder: Path) -> tuple[Verdict, str]:
    """The verdict, and the backend. `failures` are the positions in the variant's `fails` that would count."""
    trial, machine = job.trial, job.machine
    counting = [trial.variant.fails[position] for position in failures]
    lost, stall = Endings(trial.path, job.text, counting, FinishLine(folder)), None
    placement = place(trial.setup.ranks, machine.gpus, job.slot, machine.exclusive, machine.mig)
    if any(isinstance(fails.signature, Hangs) for fails in counting):
        stall = Stall(_EXPLAINED_STALL_SECONDS if job.explain else _STALL_SECONDS, lost.is_the_hang)
        placement = replace(placement, backend=placement.backend and "gloo")  # a rank that waits for NCCL spins
    endings = ranks.run(
        partial(play, Part(trial.path, job.text, trial.variant.name, trial.setup, failures, job.explain, folder)),
        placement,
        keep=processes == "kept",
        modules=trial.libraries,
        timeout=job.timeout,
        is_decisive=lambda testimony: testimony.is_unforeseen,
        stall=stall,
    )
    testimonies = [each.value for each in endings if each.how == "finished"]
    verdict = _no_answer(endings) or lost.verdict(endings) or judge(counting, trial.setup, testimonies)
    return verdict, placement.backend or ""


def _attempt(job: Job, ranks: Ranks, processes: str) -> Result:
    trial, machine = job.trial, job.machine
    variant, setup = trial.variant, trial.setup
    result = partial(
        Result, trial.case.name, variant.name, variant.role, setup, processes=processes, candidate=variant.candidate
    )
    names = [package.name for package in variant.needs] + [fails.package for fails in variant.fails]
    packages = {name: version for name in names if (version := machine.packages.get(name) or installed(name))}
    if reason := _skip_reason(trial, machine, packages):
        return result("skipped", "skipped", reason)

    # Outside its version range a failure still counts as reproduced: that is how a range is found wrong.
    expected = variant.expected_failure(setup, machine.device, packages)
    failures = [
        position
        for position, fails in enumerate(variant.fails)
        if (fails is expected if expected else fails.covers(setup, machine.device))
    ]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        verdict, backend = _run(job, ranks, processes, failures, Path(folder))
        findings = findings_in(Path(folder))
    return result(
        verdict.outcome,
        "reproduced" if expected else "clean",
        verdict.detail,
        seconds=round(time.perf_counter() - start, 3),
        signature=expected.expectation if expected else "",
        backend=backend,
        traceback=verdict.traceback,
        findings=findings,
        unanswered=verdict.outcome == "skipped",
    )


def run_trial(job: Job, ranks: Ranks, processes: str) -> Result:
    """Fresh processes are the authority: kept ones are believed only when they show what was expected."""
    first = _attempt(job, ranks, processes)
    if processes == "fresh" or not (first.surprise or first.unanswered):
        return first
    return _attempt(job, ranks, "fresh").overruling(first)
