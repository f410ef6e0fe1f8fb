"""The end of an exported script: take a device, start the ranks, train, and compare with the reference."""

from __future__ import annotations

import textwrap
from functools import partial

from repros.catalog.declaration import Named
from repros.catalog.trial import Trial
from repros.errors import WrongCall
from repros.harness.case import Training
from repros.judging.tolerances import FLOOR, TOLERANCE

_DEVICE = """\
gpus = torch._C._cuda_getDeviceCount() if torch.cuda.is_available() else 0  # NVML counts too many under MIG
device = torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.deterministic = True
"""
_NEEDS_CUDA = """\
if not gpus:
    raise SystemExit("This script needs CUDA, and torch finds no GPU.")
"""
_JOIN = """\
if gpus:
    torch.cuda.set_device(device)
backend = "nccl" if gpus >= SETUP.ranks else "gloo"
torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=SETUP.ranks)
"""
_LEAVE = """\
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
_COMPARE = """
# The same mathematics in one process, with no DDP and no checkpoint.
right = {run}(Setup(**dict(vars(SETUP), ranks=0, checkpoint="none")), device, range(SETUP.ranks or 1))
{right}
pairs = zip(run.models.named_parameters(), right.models.parameters())
checks = [(f"gradient of {{name}}", p.grad, q.grad) for (name, p), q in pairs if q.grad is not None]
floor = {floor} * sum(wanted.float().norm() ** 2 for _, _, wanted in checks) ** 0.5
checks += [(key[0], run.notes.get(key), wanted) for key, wanted in right.notes.items() if key[1] == rank]
for name, seen, wanted in checks:
    if torch.is_tensor(seen):
        gap, size = (seen - wanted).float().norm(), wanted.float().norm()
        assert gap <= {tolerance} * max(size, floor), f"{{name}} is {{gap / size:.1%}} off"
    else:
        assert seen is not None and seen == wanted, f"{{name}} is {{seen}}"
"""
_COMPARE_UPDATES = "run.check_updates(right)\n"
_COMPARE_BUFFERS = "run.check_buffers(right)\n"
_COMPARE_RANK_0S_BUFFERS = """\
if rank == 0:  # its statistics are of its own shard, or under SyncBatchNorm of all
    alone = Run(right.setup, device, [0])
    {alone}
    run.check_buffers(alone, right)
"""
_START = {
    0: "one_rank(0)",
    1: "with tempfile.TemporaryDirectory() as folder:\n        one_rank(0, folder)",
    2: "with tempfile.TemporaryDirectory() as folder:\n"
    "        torch.multiprocessing.spawn(one_rank, (folder,), SETUP.ranks)",
}


def _expression(value: object) -> str:
    if isinstance(value, partial):
        return call_of(value, None)
    text = repr(value)
    if "<" in text and not isinstance(value, str):
        raise WrongCall(f"Cannot export {text}. In CASE, use named functions, partial and plain values.")
    return text


def call_of(training: Training, run: str | None) -> str:
    """Source text that calls `training` on `run`; with no run, that makes the partial again."""
    bound = training if isinstance(training, partial) else partial(training)
    if not isinstance(bound.func, Named):
        raise WrongCall("Cannot export a lambda. In CASE, use a named function or a partial of one.")
    arguments = [*map(_expression, bound.args), *filter(None, [run])]
    arguments += [f"{name}={_expression(value)}" for name, value in bound.keywords.items()]
    return f"{bound.func}({', '.join(arguments)})" if run else f"partial({', '.join([repr(bound.func), *arguments])})"


def needs_whole_step(trial: Trial) -> bool:
    """Whether the fault may lie in an update or a buffer. Other scripts are spared the lines that check those."""
    variants = trial.variant, trial.case.variant("reported")
    predictions = (fails.signature.prediction for variant in variants for fails in variant.fails)
    return any(prediction and prediction.train for prediction in predictions)


def _comparison(trial: Trial, whole_step: bool) -> str:
    text = _COMPARE + _COMPARE_UPDATES if whole_step else _COMPARE
    if whole_step and trial.compares_buffers:
        text += _COMPARE_RANK_0S_BUFFERS if trial.setup.ranks > 1 else _COMPARE_BUFFERS
    calls = {run: call_of(trial.reference, run) for run in ("right", "alone")}
    run = "WholeStepRun" if whole_step else "Run"
    return text.format(**calls, run=run, floor=FLOOR, tolerance=TOLERANCE[trial.setup.dtype])


def launcher(trial: Trial, compares: bool, whole_step: bool) -> str:
    setup = trial.setup
    run, verdict = "Run(SETUP, device, [rank])", "the gradient matches the reference" if compares else "no error"
    if whole_step:
        run = f"WholeStepRun(SETUP, device, [rank], tolerance={TOLERANCE[setup.dtype]})"
        verdict = "the step matches the reference"
    training = f"run = {run}\n{call_of(trial.variant.train, 'run')}\n"
    body = _DEVICE + _NEEDS_CUDA if trial.variant.cuda_only else _DEVICE
    body += _JOIN + training + _LEAVE if setup.ranks else training
    if compares:
        body += _comparison(trial, whole_step)
    body += f'print(f"torch {{torch.__version__}} on {{device}}: {verdict}")'
    parts = [
        f"SETUP = {setup!r}".replace("'", '"'),
        f"def one_rank({'rank, folder' if setup.ranks else 'rank'}):\n{textwrap.indent(body, '    ')}",
        f'if __name__ == "__main__":\n    {_START[min(2, setup.ranks)]}\n',
    ]
    return "\n\n\n".join(parts)
