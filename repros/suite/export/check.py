"""The lines of a script that keep what each step leaves behind, and compare that with the reference's.

A step is kept as one dict. For the parameter `0.bias` its keys are `0.bias`, `0.bias.grad` and `0.bias exp_avg`.
"""

from __future__ import annotations

from dataclasses import dataclass

from repros.base.rounding import FLOOR, TOLERANCE
from repros.suite.catalog.trial import Trial
from repros.suite.export.plan import IS_REFERENCE, Plan

_ROUNDING = 1e-6  # how far float32 weights that should be equal may be apart, as a share of their norm
# Code that may build an optimizer other than plain SGD.
_STATEFUL = (
    r"Ada[mdfg]|RMSprop|Rprop|ASGD|LBFGS|Muon|Optimizer\)|\.state\b|import |"
    r"'momentum|SGD\b(.*momentum|.*\*\*\w|\([^=\n]*,[^=\n]*,)"
)
_PARAMETERS = "name, p in run.models.named_parameters()"


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def may_fail_past_the_gradients(trial: Trial) -> bool:
    variants = trial.variant, trial.case.variant("reported")
    signatures = (fails.signature for variant in variants for fails in variant.fails)
    predictions = filter(None, (each.prediction for each in signatures))
    return any(each.train or (each.skipped and not each.non_finite) or each.rate_share != 1 for each in predictions)


@dataclass(frozen=True)
class Check:
    """Gradients and notes are always compared. So are updates, state and buffers, if the fault may lie in those."""

    trial: Trial
    plan: Plan

    @property
    def has_state(self) -> bool:
        return self.plan.measures_updates and (self.plan.mentions(_STATEFUL) or bool(self.trial.variant.needs))

    @property
    def _has_buffers(self) -> bool:
        return self.plan.compares_updates and self.trial.compares_buffers

    @property
    def needs_own_shard(self) -> bool:
        return self._has_buffers and not self.plan.is_one_process

    @property
    def _follows(self) -> bool:
        """Whether the reference starts each step from the trial's weights, lest the two drift apart."""
        return self.plan.has_steps and not self.plan.takes_shortcuts

    def _copy(self, tensor: str) -> str:
        is_odd = self.plan.setup.fsdp or self.plan.mentions("sparse|float8")
        return f"1.0 * portable({tensor})" if is_odd else f"1.0 * {tensor}"

    def before_training(self) -> list[str]:
        if not self.has_state:
            return []
        tracking = "lambda cls, *_, **__: run.optimizers.append(object.__new__(cls)) or run.optimizers[-1]"
        return [f"torch.optim.Optimizer.__new__ = {tracking}"]

    def keep_initial(self) -> list[str]:
        weights = f"{{name: {self._copy('p.data')} for {_PARAMETERS}}}"
        return [f"run.initial.update({weights} | run.initial)"] * self.plan.measures_updates

    def _states(self) -> tuple[list[str], list[str]]:
        """Lines that find each parameter's state, and the dicts to keep. An update by hand has none."""
        each = "o in run.optimizers" + ' if not hasattr(o, "optim")' * self.plan.mentions("ZeroRedundancy")
        return [
            f'held = {{p: o.state.get(p, {{}}) for {each} for group in o.param_groups for p in group["params"]}}',
            f"held = {{name: held[p] for {_PARAMETERS} if p in held}}",
        ], [
            '{f"{n} state": {k for k, v in held[n].items() if v is not None} for n in held}',
            f'{{f"{{n}} {{k}}": {self._copy("v")} for n in held for k, v in held[n].items() if torch.is_tensor(v)}}',
        ]

    def record(self) -> list[str]:
        plan, lines = self.plan, []
        parts = [f'{{f"{{name}}.grad": p.grad if p.grad is None else {self._copy("p.grad")} for {_PARAMETERS}}}']
        if self._has_buffers and plan.mentions("persistent|extra_state"):
            tensors = "[*run.models.named_parameters(), *run.models.named_buffers()]"
        else:
            tensors = "run.models.state_dict().items()" if self._has_buffers else "run.models.named_parameters()"
        if plan.compares_updates or self._follows:
            parts.append(f"{{name: {self._copy('value.data')} for name, value in {tensors}}}")
        if self.has_state:
            held, states = self._states()
            lines, parts = held, parts + states
        if plan.uses("note"):
            notes = "(name, _), value in run.notes.items()" if plan.keeps_run else "name, value in run.notes.items()"
            if not plan.is_one_process:
                notes = "(name, of), value in run.notes.items() if of == torch.distributed.get_rank()"
            parts.append(f"{{name: 1.0 * value if torch.is_tensor(value) else value for {notes}}}")
        lines += [f"kept {'|=' if number else '='} {part}" for number, part in enumerate(parts[:-1])]
        lines.append(f"run.history.append({'kept | ' * (len(parts) > 1)}{parts[-1]})")
        weights = f"run.actual[len(run.history) - 1] if {IS_REFERENCE} else {{}}"
        return lines + [f"run.models.load_state_dict({weights}, strict=False)"] * self._follows

    def steps(self) -> str:
        """In place of `Run.steps`."""
        has_option, clear = self.plan.mentions(r"\brun\.steps(\(.*,|(?!\())"), "run.models.zero_grad(set_to_none=True)"
        body = [*(["if clear:", f"    {clear}"] if has_option else [clear]), *self.keep_initial()]
        loop = ["for _ in range(count):", *indented([*body, "yield len(run.history)", *self.record()])]
        return "\n".join([f"def steps(count{', clear=True' * has_option}):", *indented(loop)])

    def subclass(self) -> str:
        """Of the real `Run`, for a case whose code stays as it is."""
        loop = ["for number in super().steps(count, clear):", *indented(["yield number", *self.record()])]
        methods = ["def steps(self, count, clear=True):", *indented(loop)]
        if initial := self.keep_initial():
            body = ["prepared = super().prepare(model, **options)", *initial, "return prepared"]
            methods += ["", "def prepare(self, model, **options):", *indented(body)]
        return "\n".join(["class CheckedRun(Run):", *(line.rstrip() for line in indented(methods))])

    def _names(self) -> str:
        """Those to compare, each as `n`."""
        tests = ['(n in run.right or ".grad" in n)']
        if self.has_state:
            tests.append('(n in run.seen or " " not in n)')
        if self._follows and not self.plan.compares_updates:
            tests = ['(".grad" in n or n in run.right and f"{n}.grad" not in run.right)']
        return f"n in run.right | run.seen if {' and '.join(tests) if tests[1:] else tests[0][1:-1]}"

    def _allowances(self, tolerance: float) -> list[str]:
        lines = []
        if self.has_state:
            gradient = 'run.right.get(key := run.name.split()[0] + ".grad")'
            why = "Adam makes a full step of mere rounding"
            lines += [
                f'if getattr(run.a, "shape", 0) == getattr({gradient}, "shape", 1):',
                f"    run.a = run.a.where(run.seen[key].isclose(run.right[key], {tolerance}, 0), run.b)  # {why}",
            ]
        if self.needs_own_shard:
            lines += [
                "if run.name in dict(run.models.named_buffers()):  # of one shard, or under SyncBatchNorm of all",
                "    run.b = run.a if rank else min(run.b, run.alone[run.number][run.name], key=run.a.dist)",
            ]
        return lines

    def _assertion(self, tolerance: float) -> list[str]:
        """As in the verdict, an error is measured by its norm, and a gradient's against no less than the floor."""
        unequal = "[run.a != run.b]" * (self._has_buffers and self.plan.mentions(r"\binf\b|mask"))  # inf - inf is NaN
        norms = f"((run.a - run.b){unequal}.norm(), run.b{unequal}.norm())"
        others = "(1e30 * (run.a != run.b), 0)"
        lines = [f"run.gap, run.size = {norms} if torch.is_tensor(run.a) and torch.is_tensor(run.b) else {others}"]
        limit = f'{tolerance} * max(run.size, run.floor * (".grad" in run.name))'
        if self.plan.measures_updates:
            is_weight = 'f"{run.name}.grad" in run.right and (w := run.start.get(run.name, run.b)).shape == run.b.shape'
            update = f"run.b.dist(w) + run.size * torch.finfo(run.b.dtype).eps / {tolerance}"
            lines += [
                f"if {is_weight}:  # measure a weight by its update",
                f"    run.size = {update} if run.updates else torch.inf",
            ]
        elif self.plan.compares_updates:
            limit = f'({tolerance:.0e} if ".grad" in run.name else {_ROUNDING}) * max(run.size, run.floor)'
        message = 'f"in step {run.number}, {run.name} is {run.a}, not {run.b}"'
        return [*lines, f"assert run.gap <= {limit.replace('e-0', 'e-')}, {message}"]

    def comparison(self) -> list[str]:
        tolerance, lines = TOLERANCE[self.plan.setup.dtype], []
        gradients = 'b.norm() for name, b in run.right.items() if name.endswith(".grad") and b is not None'
        step = [
            f"run.floor = {FLOOR} * max(({gradients}), default=0)",
            f"for run.name, run.a, run.b in ((n, run.seen.get(n), run.right.get(n)) for {self._names()}):",
            *indented([*self._allowances(tolerance), *self._assertion(tolerance)]),
        ]
        targets, histories = "run.seen, run.right", "run.actual, run.expected"
        if self.plan.measures_updates:
            targets, histories = f"{targets}, run.start", f"{histories}, [run.initial, *run.actual[:-1]]"
            # As in the verdict, weights are compared only if the reference ever takes a step.
            pairs = "w, new in zip([run.initial, *run.actual], run.expected) for n in run.initial if n in new"
            lines = [f"run.updates = any(not new[n].equal(w[n]) for {pairs})"]
        return [*lines, f"for run.number, ({targets}) in enumerate(zip({histories}, strict=True)):", *indented(step)]

    @property
    def all_clear(self) -> str:
        return f"the {'steps' if self.plan.compares_updates else 'gradients'} match the reference's"
