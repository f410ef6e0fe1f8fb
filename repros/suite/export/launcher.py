"""The end of an exported script: the calls that take a device, start the ranks, train, and compare."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from functools import partial

from repros.base.errors import WrongCall
from repros.base.rounding import TOLERANCE
from repros.harness.case import Training
from repros.harness.signatures import Hangs, Signature
from repros.suite.catalog.declaration import Placeholder
from repros.suite.catalog.trial import Trial

HANG_SECONDS = 30  # ample for a slow machine to get that far
_START = {
    0: "one_rank(0)",
    1: "with tempfile.TemporaryDirectory() as folder:\n        one_rank(0, folder)",
    2: "with tempfile.TemporaryDirectory() as folder:\n"
    "        torch.multiprocessing.spawn(one_rank, (folder,), SETUP.ranks)",
}


def _expression(value: object) -> str:
    if isinstance(value, partial):
        return call_of(value, None)
    try:
        text = repr(value)
    except (RecursionError, ValueError):
        raise WrongCall(
            "Cannot export an argument that is so deep or so large. Build it inside the function."
        ) from None
    if "<" in text and not isinstance(value, str):
        raise WrongCall(f"Cannot export {text}. In CASE, use named functions, partial and plain values.")
    return text


def call_of(training: Training, run: str | None) -> str:
    """Source text that calls `training` on `run`; with no run, that makes the partial again."""
    bound = training if isinstance(training, partial) else partial(training)
    if not isinstance(bound.func, Placeholder):
        raise WrongCall("Cannot export a lambda. In CASE, use a named function or a partial of one.")
    arguments = [*map(_expression, bound.args), *filter(None, [run])]
    arguments += [f"{name}={_expression(value)}" for name, value in bound.keywords.items()]
    return f"{bound.func}({', '.join(arguments)})" if run else f"partial({', '.join([repr(bound.func), *arguments])})"


def _needs_whole_step(trial: Trial) -> bool:
    """Whether the fault may lie in an update or a buffer. Other scripts leave out the code that checks those."""
    variants = trial.variant, trial.case.variant("reported")
    predictions = (fails.signature.prediction for variant in variants for fails in variant.fails)
    return any(each and (each.train or each.skipped or each.rate_share != 1) for each in predictions)


def _checks(trial: Trial, whole_step: bool) -> list[str]:
    reference = trial.reference
    name = repr(reference) if isinstance(reference, Placeholder) else call_of(reference, None)
    arguments = f"{name}, tolerance={TOLERANCE[trial.setup.dtype]}"
    checks = [f"run.check({arguments})"]
    if whole_step and trial.compares_buffers:
        checks += ["if rank == 0:", f"    run.check_buffers({arguments})"]
    return checks


def _body(trial: Trial, signatures: Sequence[Signature]) -> list[str]:
    setup = trial.setup
    compares = not signatures or any(signature.prediction for signature in signatures)
    whole_step = compares and _needs_whole_step(trial)
    hangs = any(isinstance(signature, Hangs) for signature in signatures)
    run = "WholeStepRun" if whole_step else "CheckedRun" if compares else "Run"
    training = [f"run = {run}(SETUP, device, [rank])", call_of(trial.variant.train, "run")]
    if compares:
        training.append("run.keep()")
    if hangs:
        training.insert(0, f"faulthandler.dump_traceback_later({HANG_SECONDS}, exit=True)  # to show where it waits")
    elif any(signature.ends_process for signature in signatures):
        training.insert(0, "faulthandler.enable()  # to show where it dies")
    if setup.ranks:
        group = "in_process_group(rank, SETUP.ranks, folder, device" + (', "gloo")' if hangs else ")")
        training = [f"with {group}:", *(f"    {line}" for line in training)]
    lines = ["require_gpu()"] if trial.variant.cuda_only else []
    lines += ["device = device_of_rank(rank)", *training, *(_checks(trial, whole_step) if compares else ())]
    verdict = f"the {'step' if whole_step else 'gradient'} matches the reference" if compares else "no error"
    return [*lines, f'print(f"torch {{torch.__version__}} on {{device}}: {verdict}")']


def launcher(trial: Trial, signatures: Sequence[Signature]) -> list[str]:
    """Top-level statements. `signatures` are the failures that the script may meet."""
    setup, body = trial.setup, "\n".join(_body(trial, signatures))
    return [
        f"SETUP = {setup!r}".replace("'", '"'),
        f"def one_rank({'rank, folder' if setup.ranks else 'rank'}):\n{textwrap.indent(body, '    ')}",
        f'if __name__ == "__main__":\n    {_START[min(2, setup.ranks)]}',
    ]
