"""Take one trial from its declaration to its result."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from repros import compat
from repros.catalog.trial import Trial
from repros.execution.machine import Machine
from repros.execution.placement import place
from repros.execution.processes import Ending
from repros.execution.ranks import Ranks
from repros.harness.signatures import Signature
from repros.judging.verdict import Verdict, judge
from repros.messages import machine_trouble
from repros.results import Result
from repros.versions import installed, within
from repros.worker.rank import Part, Reply, play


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
    if machine.device == "cpu":
        return compat.missing_on_cpu(trial.setup.dtype, trial.setup.scaler)
    if trial.setup.dtype == "bfloat16" and not machine.bfloat16:
        return "needs a GPU with bfloat16"
    if machine.exclusive and trial.setup.ranks > machine.gpus:
        return f"needs {trial.setup.ranks} GPUs, because one in exclusive-process mode takes a single rank"
    return None


def _is_decisive(reply: Reply) -> bool:
    return reply.testimony.is_unforeseen


def _errors(endings: Sequence[Ending]) -> Iterable[tuple[str, str]]:
    """The message and the traceback of all that went wrong on any rank, bar the case's own failure."""
    for ending in endings:
        if ending.is_lost:
            yield ending.detail, ending.log
        elif ending.how == "finished" and not (testimony := ending.value.testimony).is_foreseen:
            runs = [testimony.evidence, *testimony.together.values(), *testimony.apart.values(), testimony.float64]
            yield from ((run.raised.message, run.raised.traceback) for run in runs if run and run.raised)


def _no_answer(endings: Sequence[Ending]) -> Verdict | None:
    for message, traceback in _errors(endings):
        if cause := machine_trouble(f"{message}\n{traceback}"):  # a library may wrap the error in its own
            return Verdict("skipped", f"no answer: {cause}", traceback)
    return None


def _verdict(endings: Sequence[Ending], signatures: Sequence[Signature], trial: Trial) -> Verdict:
    for how in ("died", "raised", "hung"):  # the earlier ones cause the later ones
        for rank, ending in enumerate(endings):
            if ending.how == how:
                return Verdict("error", f"rank {rank} {ending.detail}", ending.log)
    return judge(signatures, trial.setup, [each.value.testimony for each in endings if each.how == "finished"])


def _attempt(job: Job, ranks: Ranks, processes: str) -> Result:
    trial, machine = job.trial, job.machine
    variant, setup = trial.variant, trial.setup
    result = partial(Result, trial.case.name, variant.name, variant.role, setup, processes=processes)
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
    placement = place(setup.ranks, machine.gpus, job.slot, machine.exclusive)
    start = time.perf_counter()
    endings = ranks.run(
        partial(play, Part(trial.path, job.text, variant.name, setup, failures, job.explain)),
        placement,
        keep=processes == "kept",
        modules=trial.libraries,
        timeout=job.timeout,
        is_decisive=_is_decisive,
    )
    unanswered = _no_answer(endings)
    verdict = unanswered or _verdict(endings, [variant.fails[position].signature for position in failures], trial)
    return result(
        verdict.outcome,
        "reproduced" if expected else "clean",
        verdict.detail,
        seconds=round(time.perf_counter() - start, 3),
        signature=str(expected.signature) if expected else "",
        backend=placement.backend or "",
        traceback=verdict.traceback,
        findings=[finding for each in endings if each.how == "finished" for finding in each.value.findings],
        unanswered=unanswered is not None,
    )


def run_trial(job: Job, ranks: Ranks, processes: str) -> Result:
    """Fresh processes are the authority: kept ones are believed only when they show what was expected."""
    first = _attempt(job, ranks, processes)
    if processes == "fresh" or not (first.surprise or first.unanswered):
        return first
    return _attempt(job, ranks, "fresh").overruling(first)
