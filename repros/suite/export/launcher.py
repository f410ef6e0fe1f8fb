"""The end of an exported script: the lines that take a device, start the ranks, train, and compare."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from repros.base.errors import WrongCall
from repros.harness.case import Training
from repros.harness.signatures import Hangs, Signature
from repros.suite.catalog.declaration import Placeholder
from repros.suite.catalog.source import used_by
from repros.suite.catalog.trial import Trial
from repros.suite.export.check import Check, indented
from repros.suite.export.inlining import NEW_SCALER, literal
from repros.suite.export.plan import IS_REFERENCE, Plan

HANG_SECONDS = 30  # ample for a slow machine to get that far
_FRESH = {"models": "{nn}.ModuleList()", "notes": "{}", "steps_done": "0", "shard": "run.shards[0]"}


def _expression(value: object) -> str:
    if isinstance(value, partial):
        return text_of(value)
    try:
        text = repr(value)
    except (RecursionError, ValueError):
        raise WrongCall(
            "Cannot export an argument that is so deep or so large. Build it inside the function."
        ) from None
    if "<" in text and not isinstance(value, str):
        raise WrongCall(f"Cannot export {text}. In CASE, use named functions, partial and plain values.")
    return literal(value)


def _parts(training: Training) -> list[str]:
    """The function's name, and then its arguments."""
    bound = training if isinstance(training, partial) else partial(training)
    if not isinstance(bound.func, Placeholder):
        raise WrongCall("Cannot export a lambda. In CASE, use a named function or a partial of one.")
    keywords = (f"{name}={_expression(value)}" for name, value in bound.keywords.items())
    return [repr(bound.func), *map(_expression, bound.args), *keywords]


def text_of(training: Training) -> str:
    """Source text that makes `training` again."""
    parts = _parts(training)
    return f"partial({', '.join(parts)})" if parts[1:] else parts[0]


def names_in(trainings: Sequence[Training]) -> set[str]:
    return used_by(ast.parse("\n".join(map(text_of, trainings))))


def _assignment(values: Mapping[str, str]) -> list[str]:
    """One line that sets these globals of the script, if there are any."""
    return [f"{', '.join(f'run.{name}' for name in values)} = {', '.join(values.values())}"] * bool(values)


@dataclass(frozen=True)
class Launcher:
    trial: Trial
    plan: Plan
    signatures: Sequence[Signature]  # the failures that the script may meet
    used: Collection[str]  # what the rest of the script takes from `run`
    is_spaced: bool

    @property
    def _hangs(self) -> bool:
        return any(isinstance(signature, Hangs) for signature in self.signatures)

    def _device(self, check: Check) -> list[str]:
        """With the other globals that last for the whole script."""
        plan = self.plan
        lines = ['assert torch.cuda.is_available(), "This script needs CUDA."'] * self.trial.variant.cuda_only
        cuda = '"cuda"' if lines else '"cuda" if torch.cuda.is_available() else "cpu"'
        lists = ["actual", "expected", *["alone"] * check.needs_own_shard, *["optimizers"] * check.has_state]
        values = dict.fromkeys(lists * plan.compares, "[]") | ({"initial": "{}"} if plan.measures_updates else {})
        device = {"device": f"torch.device({cuda})" if plan.is_one_process else "device_of_rank(rank)"}
        lines += _assignment(values | device) if len(values) < 4 else _assignment(values) + _assignment(device)
        uses_cudnn = self.trial.variant.needs or plan.mentions("(?i)conv|rnn|lstm|gru")
        if plan.compares and not plan.is_half and (uses_cudnn or self.is_spaced):
            lines.append("torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False")
        if self._hangs:
            lines.append(f"faulthandler.dump_traceback_later({HANG_SECONDS}, exit=True)  # to show where it waits")
        elif any(signature.ends_process for signature in self.signatures):
            lines.append("faulthandler.enable()  # to show where it dies")
        return lines

    def _start(self) -> list[str]:
        """What each training begins with."""
        needed = {*self.used, "models"} if self.plan.compares else self.used
        fresh = {name: value.replace("{nn}", self.plan.nn) for name, value in _FRESH.items() if name in needed}
        scaler = {"scaler": NEW_SCALER if self.plan.setup.scaler else "None"} if "scaler" in needed else {}
        return ["torch.manual_seed(0)", *_assignment(fresh), *_assignment(scaler)]

    def _train(self) -> list[str]:
        name, *arguments = _parts(train := self.trial.variant.train)
        if self.plan.keeps_run:
            shard = "0" if self.plan.is_one_process else "rank"
            return [f"{text_of(train)}(Run({literal(self.plan.setup)}, run.device, [{shard}]))"]
        shards = [] if self.plan.is_one_process else ["run.shards = [rank]"]
        return [*shards, *self._start(), f"{name}({', '.join(arguments)})"]

    def _train_both(self, check: Check) -> list[str]:
        plan, train, reference = self.plan, self.trial.variant.train, self.trial.reference
        rows = {"run.actual": (train, "[rank]"), "run.expected": (reference, f"range({plan.setup.ranks})")}
        rows |= {"run.alone": (reference, "[rank]")} if check.needs_own_shard else {}
        width = 2 if plan.is_one_process else 3
        table = (", ".join([name, text_of(training), shards][:width]) for name, (training, shards) in rows.items())
        tail = "  # what follows the last step counts as one more"
        if plan.keeps_run:
            body = [
                f"run.setup = {literal(plan.setups[0])}",
                f"if {IS_REFERENCE}:",
                f"    run.setup = {literal(plan.setups[1])}",
                f"run.harness = CheckedRun(run.setup, run.device, {'[0]' if plan.is_one_process else 'run.shards'})",
                "run.models, run.notes = run.harness.models, run.harness.notes",
                f"[run.training(run.harness) for _ in run.harness.steps(1)]{tail}",
            ]
        elif plan.has_steps:
            body = [*self._start(), f"[run.training() for _ in run.steps(1)]{tail}"]
        else:
            body = [*self._start(), "run.training()", *check.record()]
        names = ", ".join(["run.history", "run.training", "run.shards"][:width])
        return [*check.before_training(), f"for {names} in [({'), ('.join(table)})]:", *indented(body)]

    def _in_group(self, training: list[str]) -> list[str]:
        ranks = self.plan.setup.ranks
        if ranks > 1:
            backend = ', "gloo"' * self._hangs
            return [f"with in_process_group(rank, {ranks}, folder, run.device{backend}):", *indented(training)]
        # gloo takes CUDA tensors too, but not in the collectives of FSDP2.
        backend = '"nccl" if run.device.type == "cuda" else "gloo"' if self.plan.setup.fsdp else '"gloo"'
        alone = "store=torch.distributed.HashStore(), rank=0, world_size=1"
        return [f"torch.distributed.init_process_group({backend}, {alone})"] * ranks + training

    def statements(self) -> list[str]:
        check, compares = Check(self.trial, self.plan), self.plan.compares
        lines = [*self._device(check), *self._in_group(self._train_both(check) if compares else self._train())]
        lines += check.comparison() if compares else []
        if self.is_spaced:
            verdict = check.all_clear if compares else "no error"
            lines.append(f'print(f"torch {{torch.__version__}} on {{run.device}}: {verdict}")')
        main = 'if __name__ == "__main__":'
        if self.plan.is_one_process:
            starts_processes = self.plan.keeps_run or self.plan.mentions("num_workers|multiprocessing")
            return ["\n".join([main, *indented(lines)] if starts_processes else lines)]
        spawn = f"torch.multiprocessing.spawn(one_rank, (folder,), {self.plan.setup.ranks})"
        return [
            "\n".join(["def one_rank(rank, folder):", *indented(lines)]),
            "\n".join([main, *indented(["with tempfile.TemporaryDirectory() as folder:", f"    {spawn}"])]),
        ]
