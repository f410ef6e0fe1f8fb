"""The lines of a script that keep what each step leaves behind, and compare that with the reference's."""

from __future__ import annotations

from dataclasses import dataclass

from repros.base.rounding import FLOOR, TOLERANCE
from repros.harness.case import Variant
from repros.suite.catalog.trial import Trial
from repros.suite.export.plan import IS_REFERENCE, Plan, members

# A wrong update is a small part of a weight, so where one is expected only float32's own rounding is allowed.
EXACT = 1e-6


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _may_lie_past_the_gradients(variant: Variant) -> bool:
    predictions = filter(None, (fails.signature.prediction for fails in variant.fails))
    return any(each.train or (each.skipped and not each.non_finite) or each.rate_share != 1 for each in predictions)


@dataclass(frozen=True)
class Check:
    """Gradients and notes are always compared, and weights and buffers if the fault may lie in those."""

    trial: Trial
    plan: Plan

    @property
    def has_weights(self) -> bool:
        return any(map(_may_lie_past_the_gradients, [self.trial.variant, self.trial.case.variant("reported")]))

    @property
    def has_notes(self) -> bool:
        return "note" in members(self.plan.code)

    @property
    def needs_own_shard(self) -> bool:
        return self.has_weights and self.trial.compares_buffers and not self.plan.is_one_process

    @property
    def _follows(self) -> bool:
        """Whether the reference starts each step from the trial's weights, lest the two drift apart."""
        may_drift = self.plan.is_half and not _may_lie_past_the_gradients(self.trial.variant)  # or they must be equal
        return self.plan.has_steps and (may_drift or self.needs_own_shard)

    def record(self) -> list[str]:
        plan, value = self.plan, "portable({})" if self.plan.setup.fsdp else "{}"
        gradient = "p.grad"  # the next step starts with new ones, unless they are kept or sharded
        if plan.setup.fsdp or plan.mentions(r"\brun\.steps\(.*,"):
            gradient = f"p.grad if p.grad is None else {value.format('p.grad')}.clone()"
        parts = [f'{{f"{{name}}.grad": {gradient} for name, p in run.models.named_parameters()}}']
        if self.has_weights or self._follows:
            state = (
                "run.models.state_dict().items()" if self.trial.compares_buffers else "run.models.named_parameters()"
            )
            if self.trial.compares_buffers and plan.mentions("persistent|extra_state"):
                state = "[*run.models.named_parameters(), *run.models.named_buffers()]"
            parts.append(f"{{name: 1.0 * {value.format('value.data')} for name, value in {state}}}")
        if self.has_notes:
            notes = "name, value in run.notes.items()"
            if not plan.is_one_process:
                notes = "(name, of), value in run.notes.items() if of == torch.distributed.get_rank()"
            parts.append(f"{{name: 1.0 * value if torch.is_tensor(value) else value for {notes}}}")
        lines = [f"kept {'|=' if number else '='} {part}" for number, part in enumerate(parts[:-1])]
        return [*lines, f"run.history.append({'kept | ' * bool(lines)}{parts[-1]})"]

    def steps(self) -> str:
        """In place of `Run.steps`."""
        has_option, clear = self.plan.mentions(r"\brun\.steps\(.*,"), ["run.models.zero_grad(set_to_none=True)"]
        body = [*(["if clear:", *indented(clear)] if has_option else clear), "yield len(run.history)", *self.record()]
        if self._follows:
            weights = f"run.actual[len(run.history) - 1] if {IS_REFERENCE} else {{}}"
            body.append(f"run.models.load_state_dict({weights}, strict=False)")
        loop = ["for _ in range(count):", *indented(body)]
        return "\n".join([f"def steps(count{', clear=True' * has_option}):", *indented(loop)])

    def _allowances(self, tolerance: float) -> list[str]:
        lines = []
        if self.has_weights and self.plan.mentions(r"Adam|Ada[dfg]|RMSprop|Rprop|Muon"):
            gradient = 'run.right.get(key := f"{run.name}.grad")'
            masked = f"run.a.where(run.seen[key].isclose(run.right[key], {tolerance}, 0), run.b)"
            why = "Adam makes a full step of a gradient that is mere rounding"
            lines = [f"if {gradient} is not None:  # {why}", f"    run.a = {masked}"]
            if self.plan.is_dense:
                lines = [f"run.a = run.a if {gradient} is None else {masked}"]
        if self.needs_own_shard:
            lines += [
                "if run.name in dict(run.models.named_buffers()):  # of one shard, or under SyncBatchNorm of all",
                "    run.b = run.a if rank else min(run.b, run.alone[run.number][run.name], key=run.a.dist)",
            ]
        return lines

    def _each_value(self) -> list[str]:
        """The head of a loop over the two values, `a` and `b`, of each name."""
        names = "run.right"
        if self._follows and not self.has_weights:
            names = "(name for name in run.right if name not in run.models.state_dict())"
        elif self.plan.is_dense:
            return ["for run.name, run.a, run.b in zip(run.right, map(run.seen.get, run.right), run.right.values()):"]
        return [f"for run.name in {names}:", "    run.a, run.b = run.seen.get(run.name), run.right[run.name]"]

    def comparison(self) -> list[str]:
        """As in the verdict, an error is measured by its norm, against no less than a share of the gradients'."""
        tolerance = TOLERANCE[self.plan.setup.dtype]
        limit = str(tolerance)
        if _may_lie_past_the_gradients(self.trial.variant):
            limit = f'({tolerance} if run.name.endswith(".grad") else {EXACT})'
        has_masks = self.has_weights and self.plan.mentions(r"\binf\b")
        gap = f"(run.a - run.b){'[run.a != run.b]' * has_masks}.norm() / max(run.b.norm(), run.floor, 1e-30)"
        each = [
            *self._allowances(tolerance),
            f"run.gap = {gap} if torch.is_tensor(run.a) and torch.is_tensor(run.b) else int(run.a != run.b)",
            f'assert run.gap <= {limit}, f"in step {{run.number}}, {{run.name}} is {{run.a}}, not {{run.b}}"',
        ]
        gradients = 'b.norm() for name, b in run.right.items() if name.endswith(".grad") and b is not None'
        step = [f"run.floor = {FLOOR} * max(({gradients}), default=0)", *self._each_value(), *indented(each)]
        steps = "enumerate(zip(run.actual, run.expected, strict=True))"
        return [f"for run.number, (run.seen, run.right) in {steps}:", *indented(step)]

    @property
    def all_clear(self) -> str:
        if self.has_weights:
            return "same gradients and weights (optimizer state is not compared)"
        return "the gradients match the reference's"
